"""The batch sampler and the schedules, without processes."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trainer.config.schema import ScheduleConfig, TrainConfig
from trainer.loader.sampler import BatchSampler, evaluation_micro_batches, training_sampler
from trainer.loader.seeds import spread
from trainer.loader.split import OpenSplit
from trainer.optim.schedule import Schedule
from trainer.training.throughput import find_straggler

sizes, batches, ranks = st.integers(1, 200), st.integers(1, 70), st.integers(1, 9)
micro = st.none() | st.integers(1, 80)


def global_batch(sampler, step, count):
    """Each sample with its seed, from all ranks."""
    micro_batches = sorted(
        (micro_batch for rank in range(count) for micro_batch in sampler.micro_batches(step, rank, count)),
        key=lambda s: s.index,
    )
    return [
        pair
        for s in micro_batches
        for pair in zip(s.samples, spread(s.step_seed, s.start, len(s.samples)), strict=True)
    ]


@given(sizes, batches, micro, micro, ranks, ranks, st.integers(0, 3), st.floats(0, 1), st.booleans())
def test_an_epoch_has_each_sample_once_wherever_it_is_resumed_and_on_any_ranks(
    size, batch, micro_before, micro_after, before, after, epoch, stop_at, invariant
):
    def sampler(micro_size, count):
        return training_sampler(
            OpenSplit.of(range(size)), TrainConfig(batch, micro_size, invariant=invariant), 5, count
        )

    unbroken, first, second = sampler(None, 1), sampler(micro_before, before), sampler(micro_after, after)
    steps = range(epoch * first.steps_per_epoch, (epoch + 1) * first.steps_per_epoch)
    cut = round(stop_at * len(steps))
    taken = [global_batch(first, step, before) for step in steps[:cut]]
    taken += [global_batch(second, step, after) for step in steps[cut:]]
    assert taken == [global_batch(unbroken, step, 1) for step in steps]
    assert sorted(sample for pairs in taken for sample, _ in pairs) == list(range(size))
    assert all(
        0 < len(micro_batch.samples) <= (micro_before or batch)
        for step in steps
        for micro_batch in first.micro_batches(step)
    )


@given(sizes, batches, micro, ranks)
def test_invariant_micro_batches_do_not_depend_on_the_ranks(size, batch, micro_size, count):
    config = TrainConfig(batch, micro_size, invariant=True)
    assert training_sampler(OpenSplit.of(range(size)), config, 0, count) == training_sampler(
        OpenSplit.of(range(size)), config, 0, 1
    )


@given(st.integers(1, 40), batches, st.integers(1, 9))
def test_fixed_epochs_run_through_whole_passes(size, batch, epoch_steps):
    sampler = training_sampler(OpenSplit.of(range(size)), TrainConfig(batch, steps_per_epoch=epoch_steps), 0, 2)
    taken = [sample for step in range(size) for sample, _ in global_batch(sampler, step, 2)]
    assert all(sorted(taken[start : start + size]) == list(range(size)) for start in range(0, size * batch, size))


@given(sizes, batches, ranks)
def test_evaluation_deals_the_same_batches_each_to_one_rank(size, batch, count):
    def dealt(count):
        micro_batches = (
            s
            for rank in range(count)
            for s in evaluation_micro_batches(OpenSplit.of(range(size)), TrainConfig(batch), 0, rank, count)
        )
        return sorted(micro_batch.samples.tolist() for micro_batch in micro_batches)

    assert dealt(count) == dealt(1) and sum(dealt(count), []) == list(range(size))  # noqa: RUF017


@pytest.mark.parametrize(("even", "shares"), [(True, [64] * 4), (False, [85, 86, 43, 42])])
def test_ranks_get_even_shares(even, shares):
    sampler = training_sampler(OpenSplit.of(range(999)), TrainConfig(256, 48, even_shares=even), 0, 4)
    assert sorted(
        sum(len(micro_batch.samples) for micro_batch in sampler.micro_batches(0, rank, 4)) for rank in range(4)
    ) == sorted(shares)


def test_a_far_step_of_huge_data_is_found_without_listing_anything():
    (micro_batch,) = BatchSampler(10**11, 10, 10, shuffle=True).micro_batches(10**15)
    assert len(set(micro_batch.samples)) == 10


@pytest.mark.parametrize("size", [2**17 + 1, 400**2, 200_003])
def test_a_large_pass_is_a_thorough_shuffle(size):
    first, second = (BatchSampler(size, size, size, shuffle=True).micro_batches(epoch)[0].samples for epoch in (0, 1))
    assert np.array_equal(np.sort(first), np.arange(size))
    assert np.array_equal(BatchSampler(size, 100, 50, shuffle=True).micro_batches(3)[1].samples, first[350:400])
    assert np.abs(np.corrcoef([first, second, np.roll(first, 1), np.arange(size)]) - np.eye(4)).max() < 0.02


def test_the_order_of_stored_runs_never_changes():
    micro_batch = BatchSampler(10, 4, 4, seed=3, shuffle=True).micro_batches(4)[0]
    assert micro_batch.samples.tolist() == np.random.RandomState([3, 1]).permutation(10)[4:8].tolist()
    assert BatchSampler(10**6, 4, 4, seed=3, shuffle=True).micro_batches(4)[0].samples.tolist() == [
        948573,
        80741,
        312951,
        784718,
    ]


def test_weighted_sampling_evens_out_the_classes():
    labels = np.repeat([0, 1], [1900, 100])
    sampler = BatchSampler(2000, 2000, 2000, shuffle=True, weights=1 / np.bincount(labels)[labels])
    assert labels[sampler.micro_batches(0)[0].samples].mean() == pytest.approx(0.5, abs=0.04)


schedulers = torch.optim.lr_scheduler


@pytest.mark.parametrize(
    ("config", "reference"),
    [
        (ScheduleConfig("cosine", final_factor=0.1), lambda o: schedulers.CosineAnnealingLR(o, 100, 0.1)),
        (ScheduleConfig("linear", final_factor=0.2), lambda o: schedulers.LinearLR(o, 1.0, 0.2, 100)),
        (ScheduleConfig("step", every_epochs=3), lambda o: schedulers.StepLR(o, 30, 0.1)),
        (
            ScheduleConfig("step", gamma=0.5, every_epochs=1, first_drop_after=4),
            lambda o: schedulers.MultiStepLR(o, range(40, 100, 10), 0.5),
        ),
        (
            ScheduleConfig("piecewise", from_epochs=[3, 8], factors=[0.1, 0.01]),
            lambda o: schedulers.MultiStepLR(o, [20, 70]),
        ),
        (ScheduleConfig("constant", warmup_steps=10), lambda o: schedulers.LinearLR(o, 0.1, 1.0, 9)),
        (
            ScheduleConfig("onecycle", warmup_steps=30),
            lambda o: schedulers.OneCycleLR(
                o, 1.0, 101, pct_start=31 / 101, final_div_factor=1e12, cycle_momentum=False
            ),
        ),
    ],
)
def test_schedules_match_torchs(config, reference):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1.0)
    scheduler, expected = reference(optimizer), []
    for _ in range(100):
        expected.append(optimizer.param_groups[0]["lr"])
        optimizer.step()
        scheduler.step()
    assert [Schedule(config, 10, 100).factor(step) for step in range(100)] == pytest.approx(expected)


@given(st.lists(st.integers(0, 60), min_size=1, max_size=9), st.integers(1, 9), st.integers(1, 4), st.booleans())
def test_micro_batches_of_like_lengths_hold_the_steps_samples_and_no_cut_pads_less(
    lengths, micro_batch_size, ranks, capped
):
    size, lengths = len(lengths), np.array(lengths)
    sampler = BatchSampler(
        size, size, micro_batch_size, shuffle=True, lengths=lengths, most_samples=micro_batch_size if capped else None
    )
    micro_batches = [
        micro_batch.samples for rank in range(ranks) for micro_batch in sampler.micro_batches(0, rank, ranks)
    ]
    assert sorted(np.concatenate(micro_batches)) == list(range(size)) and len(micro_batches) == -(
        -size // micro_batch_size
    )

    def largest(parts):
        fits = all(0 < len(part) <= (micro_batch_size if capped else size) for part in parts)
        return max(len(part) * max(*part, 1) for part in parts) if fits else np.inf

    cuts = itertools.combinations(range(1, size), len(micro_batches) - 1)
    assert largest([lengths[part] for part in micro_batches]) == min(
        largest(np.split(np.sort(lengths), cut)) for cut in cuts
    )


def test_a_rank_with_few_long_texts_is_no_straggler():
    sampler = BatchSampler(32, 32, 16, lengths=np.array([60] * 4 + [10] * 28))
    micro_batches = sampler.micro_batches(0)
    assert [len(micro_batch.samples) for micro_batch in micro_batches] == [4, 28]
    assert find_straggler([[0.0, 0.5, 0.0, sampler.work(micro_batch)] for micro_batch in micro_batches]) is None
