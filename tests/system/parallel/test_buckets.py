"""Under DDP, the gradients of a step's passes add up within the buckets, and take no memory of their own."""

from pathlib import Path

from harness import CUSTOM, assert_same_weights, in_turn, on_cpu_and_gpu


class Places:
    """Notes where the first layer's gradient lies after each backward pass, and after each all-reduce."""

    def on_start(self, run):
        self.places, self.weight = set(), run.model.hidden.weight
        self.weight.register_post_accumulate_grad_hook(lambda weight: self.places.add(weight.grad.data_ptr()))

    def after_step(self, run):
        self.places.add(self.weight.grad.data_ptr())
        Path(f"places-{run.rank}").write_text(str(len(self.places)))


@on_cpu_and_gpu
def test_accumulating_takes_no_second_set_of_gradients():
    job = (*CUSTOM, "train.micro_batch_size=3", "train.max_steps=3")
    watched = (*job, f"+hooks.places._target_={__name__}.Places", "run.dir=a")
    in_turn(2, watched, (*job, "distributed.find_unused_parameters=true", "run.dir=apart")).ok()
    assert Path("places-0").read_text() == Path("places-1").read_text() == "1"
    assert_same_weights("a", "apart")
