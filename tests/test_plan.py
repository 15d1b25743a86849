"""The slot plan and the schedules, without processes."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trainer.config import ScheduleConfig, TrainConfig
from trainer.engine.timing import find_straggler
from trainer.feed.plan import Plan, evaluation_slots, training_plan
from trainer.feed.seeds import spread
from trainer.feed.split import OpenSplit
from trainer.optim.schedule import Schedule

sizes, batches, ranks = st.integers(1, 200), st.integers(1, 70), st.integers(1, 9)
micro = st.none() | st.integers(1, 80)


def global_batch(plan, step, count):
    """Each sample with its seed, from all ranks."""
    slots = sorted((slot for rank in range(count) for slot in plan.slots(step, rank, count)), key=lambda s: s.index)
    return [pair for s in slots for pair in zip(s.samples, spread(s.step_seed, s.start, len(s.samples)), strict=True)]


@given(sizes, batches, micro, micro, ranks, ranks, st.integers(0, 3), st.floats(0, 1), st.booleans())
def test_an_epoch_has_each_sample_once_wherever_it_is_resumed_and_on_any_ranks(
    size, batch, micro_before, micro_after, before, after, epoch, stop_at, invariant
):
    def plan(micro_size, count):
        return training_plan(OpenSplit.of(range(size)), TrainConfig(batch, micro_size, invariant=invariant), 5, count)

    unbroken, first, second = plan(None, 1), plan(micro_before, before), plan(micro_after, after)
    steps = range(epoch * first.steps_per_epoch, (epoch + 1) * first.steps_per_epoch)
    cut = round(stop_at * len(steps))
    taken = [global_batch(first, step, before) for step in steps[:cut]]
    taken += [global_batch(second, step, after) for step in steps[cut:]]
    assert taken == [global_batch(unbroken, step, 1) for step in steps]
    assert sorted(sample for pairs in taken for sample, _ in pairs) == list(range(size))
    assert all(0 < len(slot.samples) <= (micro_before or batch) for step in steps for slot in first.slots(step))


@given(sizes, batches, micro, ranks)
def test_invariant_slots_do_not_depend_on_the_ranks(size, batch, micro_size, count):
    config = TrainConfig(batch, micro_size, invariant=True)
    assert training_plan(OpenSplit.of(range(size)), config, 0, count) == training_plan(
        OpenSplit.of(range(size)), config, 0, 1
    )


@given(st.integers(1, 40), batches, st.integers(1, 9))
def test_fixed_epochs_run_through_whole_passes(size, batch, epoch_steps):
    plan = training_plan(OpenSplit.of(range(size)), TrainConfig(batch, steps_per_epoch=epoch_steps), 0, 2)
    taken = [sample for step in range(size) for sample, _ in global_batch(plan, step, 2)]
    assert all(sorted(taken[start : start + size]) == list(range(size)) for start in range(0, size * batch, size))


@given(sizes, batches, ranks)
def test_evaluation_deals_the_same_batches_each_to_one_rank(size, batch, count):
    def dealt(count):
        slots = (
            s
            for rank in range(count)
            for s in evaluation_slots(OpenSplit.of(range(size)), TrainConfig(batch), 0, rank, count)
        )
        return sorted(slot.samples.tolist() for slot in slots)

    assert dealt(count) == dealt(1) and sum(dealt(count), []) == list(range(size))  # noqa: RUF017


@pytest.mark.parametrize(("even", "shares"), [(True, [64] * 4), (False, [85, 86, 43, 42])])
def test_ranks_get_even_shares(even, shares):
    plan = training_plan(OpenSplit.of(range(999)), TrainConfig(256, 48, even_shares=even), 0, 4)
    assert sorted(sum(len(slot.samples) for slot in plan.slots(0, rank, 4)) for rank in range(4)) == sorted(shares)


def test_a_far_step_of_huge_data_is_found_without_listing_anything():
    (slot,) = Plan(10**11, 10, 10, shuffle=True).slots(10**15)
    assert len(set(slot.samples)) == 10


@pytest.mark.parametrize("size", [2**17 + 1, 400**2, 200_003])
def test_a_large_pass_is_a_thorough_shuffle(size):
    first, second = (Plan(size, size, size, shuffle=True).slots(epoch)[0].samples for epoch in (0, 1))
    assert np.array_equal(np.sort(first), np.arange(size))
    assert np.array_equal(Plan(size, 100, 50, shuffle=True).slots(3)[1].samples, first[350:400])
    assert np.abs(np.corrcoef([first, second, np.roll(first, 1), np.arange(size)]) - np.eye(4)).max() < 0.02


def test_the_order_of_stored_runs_never_changes():
    slot = Plan(10, 4, 4, seed=3, shuffle=True).slots(4)[0]
    assert slot.samples.tolist() == np.random.RandomState([3, 1]).permutation(10)[4:8].tolist()
    assert Plan(10**6, 4, 4, seed=3, shuffle=True).slots(4)[0].samples.tolist() == [948573, 80741, 312951, 784718]


def test_weighted_sampling_evens_out_the_classes():
    labels = np.repeat([0, 1], [1900, 100])
    plan = Plan(2000, 2000, 2000, shuffle=True, weights=1 / np.bincount(labels)[labels])
    assert labels[plan.slots(0)[0].samples].mean() == pytest.approx(0.5, abs=0.04)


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
def test_slots_of_like_lengths_hold_the_steps_samples_and_no_cut_pads_less(lengths, slot_size, ranks, capped):
    size, lengths = len(lengths), np.array(lengths)
    plan = Plan(size, size, slot_size, shuffle=True, lengths=lengths, most_samples=slot_size if capped else None)
    slots = [slot.samples for rank in range(ranks) for slot in plan.slots(0, rank, ranks)]
    assert sorted(np.concatenate(slots)) == list(range(size)) and len(slots) == -(-size // slot_size)

    def largest(parts):
        fits = all(0 < len(part) <= (slot_size if capped else size) for part in parts)
        return max(len(part) * max(*part, 1) for part in parts) if fits else np.inf

    cuts = itertools.combinations(range(1, size), len(slots) - 1)
    assert largest([lengths[part] for part in slots]) == min(largest(np.split(np.sort(lengths), cut)) for cut in cuts)


def test_a_rank_with_few_long_texts_is_no_straggler():
    plan = Plan(32, 32, 16, lengths=np.array([60] * 4 + [10] * 28))
    slots = plan.slots(0)
    assert [len(slot.samples) for slot in slots] == [4, 28]
    assert find_straggler([[0.0, 0.5, 0.0, plan.work(slot)] for slot in slots]) is None
