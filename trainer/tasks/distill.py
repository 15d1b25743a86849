"""Distillation: a student learns a teacher's whole distribution over each next token."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from trainer.compat.transformers import has_extra_loss
from trainer.config.schema import require, require_int, require_positive
from trainer.errors import UserError, some
from trainer.interfaces.model import info_of
from trainer.interfaces.rollouts import RolloutSize
from trainer.interfaces.task import Companion, Setup, TaskNeeds
from trainer.protocols import DataInfo, Outcome
from trainer.tasks.language import log_probabilities
from trainer.tasks.language.all_logits import AllLogits
from trainer.tasks.language.base import CausalTask
from trainer.tasks.language.dropout import turn_off_dropout
from trainer.tasks.language.functions import checked_losses, require_loss
from trainer.tasks.language.head import LazyLogits, measure_head
from trainer.tasks.language.packing import TokenBatch
from trainer.tasks.language.respondent import Answering

_TEACHER = "teacher"
_NEW_TOKENS = 512
_LEAST_ROWS = 256  # each chunk adds to the head's whole gradient, so smaller ones would mostly do that


def forward_kl(student: Tensor, teacher: Tensor) -> Tensor:
    """The student must cover all that the teacher finds likely."""
    return (teacher.exp() * (teacher - student)).sum(1)


def reverse_kl(student: Tensor, teacher: Tensor) -> Tensor:
    """The student must avoid all that the teacher finds unlikely."""
    return forward_kl(teacher, student)


def jsd(student: Tensor, teacher: Tensor) -> Tensor:
    mixture = torch.logaddexp(student, teacher) - math.log(2)
    return (forward_kl(mixture, student) + forward_kl(mixture, teacher)) / 2


_LOSSES = {loss.__name__: loss for loss in (forward_kl, reverse_kl, jsd)}


class Distill(CausalTask):
    """task=distill: the divergence from a teacher, on the data's answers or on the student's own."""

    _vocabulary_size: int

    def __init__(
        self,
        info: DataInfo,
        teacher: str | None = None,
        on_policy: bool = False,
        loss: Any = "auto",
        temperature: float = 1.0,
        max_new_tokens: int = _NEW_TOKENS,
        sampler: Any = None,
        rewards: Any = None,
        reward_weights: list[float] | None = None,
    ) -> None:
        super().__init__(info, rewards=rewards, reward_weights=reward_weights)
        self.needs = self.needs_for({"on_policy": on_policy, "max_new_tokens": max_new_tokens, "rewards": rewards})
        require_loss(loss, ["auto", *_LOSSES])
        require_positive("task.temperature", temperature)
        if not on_policy and (sampler or max_new_tokens != _NEW_TOKENS):
            raise UserError("task.sampler and task.max_new_tokens have no effect without task.on_policy=true.")
        self._teacher = teacher
        self._loss = ("reverse_kl" if on_policy else "forward_kl") if loss == "auto" else loss
        self._how = Answering(answers=1, max_new_tokens=max_new_tokens, temperature=temperature)
        self._sampler = sampler

    @classmethod
    def needs_for(cls, settings: Mapping[str, Any]) -> TaskNeeds:
        on_policy = settings.get("on_policy", False)
        size = RolloutSize(1, settings.get("max_new_tokens", _NEW_TOKENS))
        require(isinstance(on_policy, bool), "task.on_policy", on_policy, "true or false")
        require_int("task.max_new_tokens", size.new_tokens, 1)
        needs = super().needs_for(settings)
        return replace(needs, target="prompt", rollouts=size, questions=True) if on_policy else needs

    def companions(self) -> list[Companion]:
        if not self._teacher:
            raise UserError("task.teacher has no value. Name a model on the hub, or a folder: task.teacher=NAME")
        return [Companion(_TEACHER, "task.teacher", str(self._teacher), "text"), *super().companions()]

    def others(self) -> list[nn.Module]:
        return [self.companion_models[_TEACHER]]

    def prepare(self, model: nn.Module, setup: Setup) -> None:
        if setup.config.command == "predict":
            return super().prepare(model, setup)
        teacher = self.companion_models[_TEACHER]
        _require_language_model(teacher, str(self._teacher))
        self._require_same_tokens(info_of(teacher).tokenizer, setup)
        # Models of one family pad their vocabularies to different sizes.
        sizes = {_vocabulary_size(each) for each in (model, teacher)}
        self._vocabulary_size = min(sizes)
        self._teachers_head = measure_head(teacher, setup) or AllLogits()
        self._divergence = self.own_loss or _LOSSES[self._loss]
        super().prepare(model, setup)
        if self.needs.rollouts:
            self.learn_from_own_answers(model, self._how, is_rewarded=False)

    def _require_same_tokens(self, teachers: Any, setup: Setup) -> None:
        """Vocabularies of one size may still differ, and a token's probability would then be another's."""
        own = self._info.tokenizer
        if own is None:
            raise UserError(
                "task=distill needs the model's tokenizer. Choose model=transformers, or set model.tokenizer."
            )
        if odd := sorted(own.get_vocab().items() ^ teachers.get_vocab().items(), key=lambda entry: entry[1]):
            examples = some(dict.fromkeys(repr(token) for token, _ in odd), 3)
            if "chat_template" in self._info.preprocessing and not teachers.chat_template:
                raise UserError(
                    f"task.teacher={self._teacher} has no chat template, and lacks the tokens {examples} of the "
                    "model's. Give plain texts in the columns prompt and completion, or text, or choose a chat model."
                )
            raise UserError(
                f"task.teacher={self._teacher} has other tokens than the model: they differ in {examples}. Choose a "
                "teacher with the same tokenizer, or let it write answers with command=predict and fine-tune on those."
            )
        limit = teachers.model_max_length
        wanted = min(own.model_max_length, setup.longest or 0)
        if wanted > limit:
            raise UserError(
                f"a sample has up to {wanted} tokens, and the teacher takes {limit}. Lower data.max_length."
            )

    def set_modes(self, model: nn.Module) -> None:
        if self.needs.rollouts:  # or the student would learn on the answers of another model than itself
            turn_off_dropout(model, "task=distill")

    def __call__(self, model: nn.Module, batch: Any, state: Any) -> Outcome:
        rows = self.arrange(batch, model)
        count = torch.ones_like(rows.targets).sum()
        compare = functools.partial(self._compare, self._teachers_logits(rows), rows.targets)
        with_terms = model.training and has_extra_loss(model)
        found, router_loss = self.head.apply(model, rows, compare, with_terms)
        losses, log_likelihoods = found.unbind(1)
        loss = losses.sum() if router_loss is None else losses.sum() + router_loss * count
        figures = {}
        if not self.needs.rollouts:
            figures["text_loss"] = -log_likelihoods.detach().sum()
        elif model.training and self._how.temperature == 1 and rows.extras and "sampled" in rows.extras:
            figures["sampler_gap"] = (log_likelihoods.detach() - rows.extras["sampled"]).abs().sum()
        return Outcome(loss, count, figures)

    @torch.no_grad()
    def _teachers_logits(self, rows: TokenBatch) -> LazyLogits:
        return self._teachers_head.for_later(self.companion_models[_TEACHER], rows, copies_weights=self.is_sharded)

    def _compare(self, teacher: LazyLogits, targets: Tensor, student: LazyLogits) -> Tensor:
        """Only a chunk of the tokens has its logits at a time, and the backward pass works them out again."""
        size = max(log_probabilities.BLOCK_ENTRIES // self._vocabulary_size, _LEAST_ROWS)
        compare = functools.partial(self._compare_chunk, student.project, teacher.project)
        chunks = zip(*(each.split(size) for each in (student.hidden, teacher.hidden, targets)), strict=True)
        return torch.cat([checkpoint(compare, *chunk, use_reentrant=False) for chunk in chunks])

    def _compare_chunk(
        self,
        of_student: Callable[[Tensor], Tensor],
        of_teacher: Callable[[Tensor], Tensor],
        students_hidden: Tensor,
        teachers_hidden: Tensor,
        targets: Tensor,
    ) -> Tensor:
        """Return each token's loss, and the student's log-probability of it."""
        logits = of_student(students_hidden)
        with torch.no_grad():
            teacher = self._softened(of_teacher(teachers_hidden))
            log_likelihoods = -functional.cross_entropy(logits, targets, reduction="none")
        losses = checked_losses(self._divergence(self._softened(logits), teacher), len(targets), "token")
        return torch.stack([losses, log_likelihoods], 1)

    def _softened(self, logits: Tensor) -> Tensor:
        return (logits[:, : self._vocabulary_size] / self._how.temperature).log_softmax(1)


def _require_language_model(teacher: Any, name: str) -> None:
    """A classifier whose embeddings are tied would load as a language model without a word."""
    if kinds := [kind for kind in teacher.config.architectures or () if kind.endswith("Classification")]:
        raise UserError(f"task.teacher={name} is a {kinds[0]}, and must be a language model.")


def _vocabulary_size(model: Any) -> int:
    return model.config.get_text_config().vocab_size
