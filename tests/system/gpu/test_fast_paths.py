"""A fast path proves itself or gives way, the doctor tries each, and one key turns them all off."""

import json
import sys
import time
from pathlib import Path
from unittest import mock

import generated
import numpy as np
import pytest
import torch
from harness import (
    CUSTOM,
    assert_same_state,
    assert_same_weights,
    failure,
    in_own_process,
    in_turn,
    on_simulated_gpu,
    real_data,
    solo,
    summary,
    torchrun,
)
from inprocess import alone, command, unwatched
from PIL import Image

from trainer.config.schema import Config, TrainConfig
from trainer.data.image_folder import ImageFolder
from trainer.device import cuda, host
from trainer.device.cuda_graph import CudaGraph
from trainer.device.marks import Marks
from trainer.doctor import fast_paths as doctors_paths
from trainer.errors import UserError
from trainer.images import dataset, device_decoder
from trainer.loader.choice import settle_decoding
from trainer.loader.image_trial import try_images
from trainer.loader.split import OpenSplit
from trainer.watch.heartbeat import Heartbeat

FAST_PATHS = ["CUDA graph", "data on the GPU", "marks", "micro-batch search", "decoding on the GPU"]
LANGUAGE_PATHS = ["packing and the head", "tuned step", "sharding", "four bits"]
PHOTOS = ("data=image_folder", "data.root=photos", "data.size=24", "train.batch_size=8", "data.workers=0")
GPU = torch.device("cuda", 1)


def doctors_rows():
    checks = json.loads(Path("doctor.json").read_text())["checks"]
    return {check["name"]: check for check in checks}


@pytest.mark.gpu
def test_the_doctor_finds_that_each_fast_path_agrees_and_says_which_is_faster():
    assert "link 0-1" in torchrun(2, "command=doctor", "output=doctor.json").ok().output
    rows = doctors_rows()
    assert all(rows[name]["status"] == "pass" and "as fast" in rows[name]["detail"] for name in FAST_PATHS), rows
    assert all(rows[name]["status"] == "pass" for name in ("one step", *LANGUAGE_PATHS)), rows


@on_simulated_gpu
def test_the_doctor_tells_a_path_that_gives_way_from_one_that_goes_wrong():
    result = solo(
        "command=doctor", "output=doctor.json", env={"SIMULATED_FAULT": "late-replay,decoder,events,fused-norm"}
    )
    rows = doctors_rows()
    assert result.code == 1 and [rows[name]["status"] for name in FAST_PATHS] == [
        "fail",
        "pass",
        "warn",
        "pass",
        "warn",
    ]
    assert rows["tuned step"]["status"] == "warn" and "without RMSNorm" in rows["tuned step"]["detail"]
    assert "train.fast_paths=false" in rows["CUDA graph"]["remedy"] and "Pillow" in rows[FAST_PATHS[-1]]["detail"]


@on_simulated_gpu
@in_own_process
def test_the_doctor_tries_the_jobs_own_photos_and_names_a_trial_that_raises():
    generated.photos("photos")
    planted = mock.patch.object(doctors_paths, "language_trials", return_value={"planted": lambda name: 1 / 0})
    with unwatched(), planted, pytest.raises(ZeroDivisionError):
        command([*PHOTOS, "command=doctor", "output=doctor.json"])
    rows = doctors_rows()
    assert "crops of your photos" in rows[FAST_PATHS[-1]]["detail"]
    assert rows["planted"]["status"] == "fail" and "ZeroDivisionError" in rows["planted"]["detail"]


@on_simulated_gpu
def test_one_key_turns_all_of_them_off():
    """On a GPU where each of them would fail, and say so."""
    generated.photos("photos")
    asked = ("train.graph=true", "train.micro_batch_size=auto", "train.fast_paths=false", "train.epochs=5")
    result = in_turn(
        1,
        [*PHOTOS, "data.decode=gpu", *asked, "run.dir=photos-run"],
        [*CUSTOM, "data.train._target_=planted_on_gpu.Misgathered", *asked, "run.dir=a"],
        env={"SIMULATED_FAULT": "replay,decoder,events"},
    ).ok()
    warnings = [line for line in result.output.splitlines() if line.startswith("warning")]
    assert len(warnings) == 3 + 2 and all("train.fast_paths is false" in line for line in warnings), warnings
    assert summary("photos-run")["settled"] == {"decode": "cpu"} and summary("a")["graph"]["replayed_steps"] == 0


@pytest.mark.gpu
def test_data_that_one_gpu_gathers_wrongly_stays_on_the_hosts():
    job = (*CUSTOM, "data.train._target_=planted_on_gpu.Misgathered")
    result = in_turn(2, [*job, "run.dir=a"], [*job, "loader.resident_share=0", "run.dir=plain"]).ok()
    assert result.output.count("the train data is not kept on the GPU, since the GPU gathers another batch") == 1
    assert_same_state("a", "plain")


@on_simulated_gpu
def test_a_decoder_that_is_wrong_on_one_rank_gives_way_on_all_even_when_it_was_asked_for():
    generated.photos("photos")
    jobs = ([*PHOTOS, "train.epochs=1", f"data.decode={way}", f"run.dir={way}"] for way in ("gpu", "cpu"))
    output = in_turn(2, *jobs, env={"SIMULATED_FAULT": "decoder:1"}).ok().output
    assert "warning: training images are prepared on the CPU and not on the device: on rank 1 its pixels" in output
    assert_same_state("gpu", "cpu")


@on_simulated_gpu
def test_the_verdict_on_a_crash_in_the_decoder_names_the_key():
    generated.photos("photos")
    result = solo(*PHOTOS, "data.decode=gpu", "run.dir=a", env={"SIMULATED_FAULT": "decoder-crash"})
    assert result.code and failure("a")["kind"] == "crash"
    assert "decoding of images on the GPU: train.fast_paths=false" in failure("a")["advice"]


def training_split(folder="photos", **options):
    source = ImageFolder(str(Path(folder).absolute()), **{"size": 24, **options})
    return OpenSplit.of(source.open("train", source.describe({})))


def choice(wanted, config=None, cores=2, **options):
    return settle_decoding(training_split(**options), wanted, config or Config(), alone(GPU), cores)[1]


@on_simulated_gpu
@in_own_process
def test_auto_takes_the_faster_way_of_decoding():
    """The planted delays are a hundred times the work itself."""
    generated.photos("photos", [("train", 2), ("val", 1)])
    with cuda.bound(GPU), pytest.MonkeyPatch.context() as patch:
        patch.setenv("SIMULATED_FAULT", "slow-decoder")
        assert [choice("auto"), choice("gpu")] == ["cpu", "gpu"]
        patch.delenv("SIMULATED_FAULT")
        patch.setattr(dataset, "decode", lambda *given, decode=dataset.decode: time.sleep(0.2) or decode(*given))
        assert choice("auto") == "gpu" and choice("auto", Config(train=TrainConfig(invariant=True))) == "cpu"


@on_simulated_gpu
@in_own_process
def test_either_decoder_serves_and_with_none_the_cpu_does():
    generated.photos("photos")
    with cuda.bound(GPU):
        for absent in ([], ["torchcodec.decoders"], ["torchcodec.decoders", "torchvision.io"]):
            sys.modules.update(dict.fromkeys(absent))
            device_decoder._decoders.cache_clear()
            assert choice("gpu") == ("gpu" if len(absent) < 2 else "cpu")


@on_simulated_gpu
@in_own_process
def test_a_photo_that_the_gpu_cannot_shrink_enough_goes_the_cpus_way():
    generated.photos("photos", [("train", 2), ("val", 1)])
    Image.fromarray(np.full((1500, 2000, 3), 90, np.uint8)).save("photos/train/red/large.jpg")
    with cuda.bound(GPU):
        assert choice("gpu", interpolation="bicubic", crop_scale=[1, 1]) == "gpu"


@on_simulated_gpu
@in_own_process
def test_what_only_the_cpu_can_do_and_a_trial_that_raises_leave_the_photos_to_it():
    generated.photos("photos")
    with cuda.bound(GPU):
        with pytest.raises(UserError, match="only on the CPU"):
            choice("gpu", trivial_augment=True)
        assert choice("auto", trivial_augment=True) == "cpu"
        with mock.patch.object(device_decoder, "resized", side_effect=ZeroDivisionError):
            assert choice("gpu") == "cpu"


@on_simulated_gpu
@in_own_process
def test_a_photo_that_the_gpus_decoder_refuses_is_left_to_pillow_and_a_damaged_one_is_named():
    generated.photos("photos", [("train", 2), ("val", 1)])
    images = device_decoder.EncodedImages(training_split().dataset)
    batch = OpenSplit.of(images).collate_samples([images[index] for index in range(len(images))])
    Path("photos/train/red/0.jpg").write_bytes(b"no photo")
    with cuda.bound(GPU), mock.patch.object(device_decoder, "_decoders", return_value=[mock.Mock(side_effect=OSError)]):
        (crops, _), unreadable = images.decode_on_device(batch, GPU)
    assert crops.device == GPU and len(crops) == len(images) - 1 and "red/0.jpg" in "".join(unreadable.values())


@pytest.mark.gpu
@in_own_process
def test_a_large_batch_is_copied_aside_and_waited_for():
    batch = torch.arange(1 << 19, dtype=torch.float64)
    gpu = torch.device("cuda", torch.cuda.device_count() - 1)
    with cuda.bound(gpu):
        assert cuda.Uploader(gpu)([batch])[0].sum().item() == batch.sum().item()


@on_simulated_gpu
@in_own_process
def test_marks_that_fail_in_mid_run_are_turned_off():
    with cuda.bound(GPU):
        marks = Marks(Heartbeat())
        marks.start(GPU)
        with mock.patch.object(torch.cuda.Event, "record", side_effect=RuntimeError("planted")) as record:
            marks.record("forward")
            marks.record("backward")
        marks.close()
    assert record.call_count == 1


@on_simulated_gpu
@in_own_process
def test_the_cache_on_the_gpu_is_compared_with_the_workers_crops():
    from trainer.images import device_cache

    generated.photos("photos")
    with cuda.bound(GPU), pytest.MonkeyPatch.context() as patch:
        assert choice("auto", cache=True) == "gpu"
        patch.setattr(device_cache, "_weights", lambda *given, weights=device_cache._weights: weights(*given) / 2)
        assert choice("auto", cache=True) == "cpu"


@on_simulated_gpu
@in_own_process
def test_real_photos_pass_the_trial():
    plain = training_split(real_data("hymenoptera"), size=224)
    with cuda.bound(GPU):
        trial = try_images(plain, OpenSplit.of(device_decoder.EncodedImages(plain.dataset)), 1, alone(GPU))
    assert trial.problem is None and 0 < trial.difference < 5, trial


@on_simulated_gpu
def test_the_size_that_the_search_finds_fits_when_gradients_accumulate():
    job = (*CUSTOM, "model._target_=planted_on_gpu.Wide", "train.batch_size=96", "train.steps_per_epoch=2")
    job += ("train.epochs=1", "data.val=null", "train.micro_batch_size=auto", "run.dir=a")
    torchrun(2, *job, env={"SIMULATED_MEMORY_MB": 100}).ok()
    assert 1 < summary("a")["settled"]["micro_batch_size"] < 48


@pytest.mark.parametrize(
    "complaint",
    ["FIND was unable to find an engine to execute this computation", "CUDA error: CUBLAS_STATUS_ALLOC_FAILED"],
)
def test_the_libraries_own_words_for_too_little_memory_mean_that_it_does_not_fit(complaint):
    model = ("model._target_=planted.Cramped", "+model.room=[5]", f"+model.complaint='{complaint}'")
    solo(*CUSTOM, *model, "train.micro_batch_size=auto", "run.dir=a").ok()
    assert summary("a")["settled"] == {"micro_batch_size": 4}


def test_a_search_that_fails_gives_way_to_the_whole_share():
    task = ("task=custom", "task._target_=planted_on_gpu.UncopyableTask")
    output = solo(*CUSTOM, *task, "train.micro_batch_size=auto", "run.dir=a").ok().output
    assert "whole share at once, since the search for a size failed (TypeError" in output
    solo(*CUSTOM, *task, "run.dir=plain").ok()
    assert_same_weights("a", "plain")


@on_simulated_gpu
def test_each_job_of_a_sweep_finds_the_gpus_memory_free():
    """The first job leaves most of the memory in torch's cache."""
    job = (*CUSTOM, "model._target_=planted_on_gpu.Greedy", "data.train._target_=planted_on_gpu.Bulky", "data.val=null")
    solo(*job, "--multirun", "seed=0,1", "run.dir=s", env={"SIMULATED_MEMORY_MB": 64}).ok()
    assert Path("gathered").read_text().split() == ["gpu"] * 2


@on_simulated_gpu
@pytest.mark.parametrize("version", ["2.11.0", "2.13.0", "2.14.1"])
@in_own_process
def test_a_capture_that_cannot_end_leaves_the_memory_and_the_generator_as_they_were(version):
    torch.__version__ = torch.torch_version.TorchVersion(version)  # the simulation fails as that version does

    def spoil():
        torch.ones(1 << 20, device=GPU)
        torch.cuda.synchronize()

    with cuda.bound(GPU):
        for work, error in ((spoil, torch.AcceleratorError), (lambda: 1 / 0, ZeroDivisionError)):
            graph = CudaGraph(GPU)
            with pytest.raises(error):
                graph.capture(work)
            graph.release()
            assert torch.rand(9, device=GPU).sum() > 0
            cuda.release_memory()
            assert torch.cuda.memory_reserved(GPU) == 0


@on_simulated_gpu
@in_own_process
def test_a_graph_that_leaves_no_room_for_eager_steps_is_refused():
    with cuda.bound(GPU), pytest.MonkeyPatch.context() as patch, pytest.raises(MemoryError, match="holds 48 MB"):
        patch.setenv("SIMULATED_MEMORY_MB", "100")
        CudaGraph(GPU).capture(lambda: torch.zeros(12 << 20, device=GPU))


@on_simulated_gpu
@in_own_process
def test_a_graph_outlives_the_marks_that_it_writes():
    with cuda.bound(GPU):
        marks, graph, count = Marks(Heartbeat()), CudaGraph(GPU), torch.zeros((), device=GPU)
        marks.start(GPU)
        with marks.capturing():
            graph.capture(lambda: (marks.record("forward"), count.add_(1)))
        marks.close()
        graph.replay()
        assert count.item() == 1


@pytest.mark.parametrize(
    ("folder", "files"),
    [
        ("job", {"max": "1000", "current": "900", "stat": "anon 600\nactive_file 100\ninactive_file 200"}),
        (
            "memory/job",
            {"limit_in_bytes": "1000", "usage_in_bytes": "900", "stat": "total_active_file 0\ntotal_inactive_file 300"},
        ),
    ],
)
def test_the_hosts_free_memory_is_within_the_limit_of_its_control_group(folder, files):
    Path("own").write_text("0::/job/step\n")
    assert host.free_memory_bytes(Path("cgroup"), Path("own")) > 1 << 20
    Path("cgroup", folder, "step").mkdir(parents=True)
    Path("cgroup", folder, "step/memory.max").write_text("max\n")
    for name, content in files.items():
        Path("cgroup", folder, f"memory.{name}").write_text(f"{content}\n")
    assert host.free_memory_bytes(Path("cgroup"), Path("own")) == 400
