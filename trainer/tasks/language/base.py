"""What the tasks that score the tokens of a causal language model share, whatever their loss."""

import functools
import inspect
import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from trainer.compat.peft import adapter_layers, adapters_off, bare_model, has_adapters
from trainer.compat.transformers import config_of, text_config
from trainer.errors import UserError
from trainer.formats.cells import names_in
from trainer.interfaces.data_inputs import BadSample
from trainer.interfaces.model import info_of
from trainer.interfaces.source import source_traits
from trainer.interfaces.split import LOSS_MASKS
from trainer.interfaces.task import BuiltInTask, Companion, Setup, TaskNeeds, TokenScoring
from trainer.models.hub.vision import reach_in_every_pass
from trainer.protocols import IGNORED_LABEL, DataInfo
from trainer.tasks.batches import refuse_unused
from trainer.tasks.language.all_logits import AllLogits
from trainer.tasks.language.answers import Answers, prompts_in
from trainer.tasks.language.examination import Examination
from trainer.tasks.language.functions import function_of, names_function
from trainer.tasks.language.generation import Generation
from trainer.tasks.language.head import Head, measure_head
from trainer.tasks.language.judge import Judge
from trainer.tasks.language.log_probabilities import LEAST_WIDTH
from trainer.tasks.language.on_policy import OwnAnswers
from trainer.tasks.language.packing import Packing, TokenBatch, can_share_prompts, choose_packing, counts_places_in_row
from trainer.tasks.language.respondent import Answering, Respondent, users_sampler
from trainer.tasks.language.rewards import Reward, read_rewards
from trainer.tasks.language.sampling import choose_sampler
from trainer.tasks.language.tuning import imitate_tuning, tune
from trainer.text.chat.vision import Vision
from trainer.text.tokenizer import Tokenizing

log = logging.getLogger(__name__)

_USUAL_KEYS = {"input_ids", "attention_mask", "labels"}
_PACKING_KEYS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx", "shift_labels")
_SHOWN_PROMPTS = 3


class CausalTask(BuiltInTask):
    """Tries the model out, packs its batches and generates its answers. A subclass adds `__call__`, with the loss.

    As in transformers, a batch's `labels` are aligned with its `input_ids`, and the task shifts them by one.
    """

    needs = TaskNeeds(target="text", raw_inputs=True, scoring=TokenScoring(LEAST_WIDTH, imitate_tuning))
    _ignores_extras = True  # for a pickled task that has no value of its own
    _head: Head | None = None
    _packing: Packing | None = None
    predictor: Answers | None = None
    _prompts: tuple[list[int], ...] = ()
    _named_rewards: tuple[Any, Any] = (None, None)
    _temperature = 1.0  # of the log-probabilities that `per_token` returns
    _loss: Any = None  # task.loss
    _sampler: Any = None  # the user's
    _vocabulary_size: int | None = None  # if not all of the model's tokens may be sampled
    examiner: Examination | None = None
    is_sharded = False

    def __init__(
        self,
        info: DataInfo,
        ignore_extras: bool = False,
        rewards: Any = None,
        reward_weights: list[float] | None = None,
    ) -> None:
        self._info = info
        self._ignores_extras = ignore_extras
        self._named_rewards = rewards, reward_weights
        if rewards:
            self.needs = self.needs_for({"rewards": rewards})

    @classmethod
    def needs_for(cls, settings: Mapping[str, Any]) -> TaskNeeds:
        return replace(cls.needs, questions=True, validation=True) if settings.get("rewards") else cls.needs

    @functools.cached_property
    def rewards(self) -> list[Reward]:
        """They are imported only when asked for, so a run can predict and be exported without them."""
        return read_rewards(*self._named_rewards)

    def companions(self) -> list[Companion]:
        return [reward.companion for reward in self.rewards if reward.model]

    @functools.cached_property
    def own_loss(self) -> Callable[..., Any] | None:
        """The user's function, if task.loss names one."""
        return function_of("task.loss", self._loss) if names_function(self._loss) else None

    def users_functions(self) -> list[Any]:
        return list(filter(None, [self.own_loss, *(reward.function for reward in self.rewards)]))

    def others(self) -> list[nn.Module]:
        """Return the models of another kind that get the same batches, such as a teacher."""
        return []

    def prepare(self, model: nn.Module, setup: Setup) -> None:
        data = setup.config.data
        if self._info.tokenizer is not None:
            generation = Generation(setup.config.predict.tokens, setup.config.predict.temperature)
            columns = names_in(data.get("input"))
            self.predictor = replace(self._answers(), generation=generation, columns=columns, setup=setup)
            setup.undo.callback(setattr, self.predictor, "setup", None)  # the task may be pickled for another job
        if setup.config.command == "predict":
            return
        if self._has_images and self.others():
            raise UserError("the data has images, which only experiment=sft and dpo can take.")
        if self._has_images and info_of(model).hub is None:  # model=transformers has seen to it
            setup.undo.enter_context(reach_in_every_pass(model))
        self.is_sharded = setup.is_sharded
        self._head = measure_head(model, setup)
        has_rows_of_text = data.get("join_rows") is False and data.get("input") and not data.get("target")
        if self._has_images:  # a model may give its images positions and attention of their own
            log.info("samples are padded and not packed, since the data has images")
        elif (data.get("packing") or has_rows_of_text) and self._head:
            self._packing = choose_packing(self._models(model), setup, self.others())
        # Liger's kernels overwrite what a second backward pass would need, and a subclass may make one.
        if setup.tunes and self._head and not self.is_users:
            self.tuning = tune(self._models(model), self._packing, setup)
            for other in self.others():
                tune([other], self._packing, setup)
        if (
            setup.first_batch
            and source_traits(data).gives_chats
            and hasattr(model, "generate")
            and not self._has_images
        ):
            self._prompts = tuple(prompts_in(setup.first_batch(_SHOWN_PROMPTS)))
        if self.rewards or self.needs.rollouts:
            self.examiner = self._examination(model, setup)

    def _examination(self, model: nn.Module, setup: Setup) -> Examination:
        tokenizer = self._info.tokenizer
        judge = Judge(self.rewards, self.companion_models, tokenizer, setup) if self.rewards else None
        if judge and setup.first_batch:
            judge.check(setup.first_batch(_SHOWN_PROMPTS)["questions"])
        stops = [*self._answers().stop_tokens(model), tokenizer.eos_token_id]
        respondent = Respondent(
            sampler=users_sampler(self._sampler) if self._sampler else choose_sampler(model, setup),
            stop_tokens=[token for token in dict.fromkeys(stops) if token is not None],
            longest=_most_tokens(model, tokenizer),
            vocabulary_size=self._vocabulary_size,
            setup=setup,
        )
        predict = setup.config.predict
        how = Answering(answers=1, max_new_tokens=predict.tokens, temperature=predict.temperature)
        return Examination(respondent=respondent, judge=judge, how=how)

    def learn_from_own_answers(self, model: nn.Module, how: Answering, is_rewarded: bool) -> OwnAnswers:
        """Have each step sample its answers, and each validation too. A subclass calls this after `prepare`."""
        examiner = self.examiner
        assert examiner
        setup = examiner.respondent.setup
        own_answers = OwnAnswers(
            respondent=examiner.respondent,
            judge=examiner.judge if is_rewarded else None,
            how=how,
            tokenizer=self._info.tokenizer,
            packs=self.packs,
            shares_prompts=how.answers > 1 and self._packing == "buckets" and can_share_prompts(model, setup),
        )
        examiner.how = replace(examiner.how, max_new_tokens=how.max_new_tokens)
        examiner.batch_of = own_answers.batch_of
        self.on_policy = own_answers
        return own_answers

    @property
    def _has_images(self) -> bool:
        return "images" in self._info.preprocessing

    @property
    def head(self) -> Head | AllLogits:
        return self._head or AllLogits()

    @property
    def packs(self) -> bool:
        return self._packing is not None

    @property
    def logit_width(self) -> int | None:
        return None if self._head is None else LEAST_WIDTH

    def _models(self, model: nn.Module) -> list[nn.Module]:
        """Return the model and any reference. The two must compute alike."""
        return [model] if self.reference is None else [model, self.reference]

    def arrange(self, batch: Any, model: nn.Module) -> TokenBatch:
        """Find the tokens that are scored, and pack the sequences if the model has passed that trial."""
        if isinstance(batch, TokenBatch):
            return batch
        if not isinstance(batch, Mapping) or "input_ids" not in batch:
            raise UserError("task=causal_lm needs samples with input_ids. Start from experiment=causal_lm.")
        batch = dict(batch)
        if self.examiner:
            batch.pop("questions", None)
        extras = batch.pop("extras", None) if self.on_policy else None
        batch = self._usable(batch, model)
        tokens = batch.pop("input_ids")
        mask = batch.pop("attention_mask", None)
        labels = batch.pop("labels", tokens)
        positions = batch.get("position_ids")  # where they begin again, a text begins that nothing predicts
        if positions is not None and mask is None:
            _refuse_if_texts_depend_on_place(model, positions)
        for scored in (mask, positions, *(batch.pop(name, None) for name in LOSS_MASKS)):
            if scored is not None and scored.shape == labels.shape:
                labels = labels.masked_fill(scored == 0, IGNORED_LABEL)
        if mask is not None and mask.shape == tokens.shape:  # the pad token may have no embedding
            tokens = tokens.masked_fill(mask == 0, 0)
        targets = batch.pop("shift_labels", functional.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL))
        inputs = {**batch, "input_ids": tokens, "attention_mask": mask}
        rows = TokenBatch.of(inputs, labels, targets, self._packing)._replace(extras=extras)
        return rows.sharing(extras["repeated"], mask.bool()) if extras and "repeated" in extras else rows

    def _usable(self, batch: Mapping[str, Any], model: Any) -> dict[str, Any]:
        """Keep the keys that the task or the model reads. A model would take any other without a word."""
        if not (others := batch.keys() - _USUAL_KEYS) or self._has_images:
            return dict(batch)
        known = others & {*inspect.signature(type(bare_model(model)).forward).parameters, *LOSS_MASKS, *_PACKING_KEYS}
        if not self._ignores_extras:
            refuse_unused(others - known)
        return {key: value for key, value in batch.items() if key in _USUAL_KEYS or key in known}

    def per_token(self, model: Any, rows: TokenBatch, with_router: bool = False) -> tuple[Tensor, Tensor | None]:
        """Return each scored token's log-probability, and if asked the loss that balances a mixture's experts."""
        scored, router_loss = self.head.at(self._temperature).score(model, rows, with_router)
        return scored.log_probabilities, router_loss

    @torch.no_grad()
    def under_reference(self, model: nn.Module, rows: TokenBatch) -> Tensor:
        """A model with adapters has no copy. Without them it is its own reference."""
        if self.reference is not None:
            return self.per_token(self.reference, rows)[0]
        layers = adapter_layers(model)
        if has_adapters(model) and not layers:
            raise UserError(
                f"{type(self).__name__} can turn off only adapters that are layers, such as LoRA's. "
                "Use model.lora_rank."
            )
        with adapters_off(layers):
            return self.per_token(model, rows)[0]

    def _answers(self) -> Answers:
        is_chat = "chat_template" in self._info.preprocessing
        if self.predictor:
            return self.predictor
        vision = Vision(self._info.processor) if is_chat and self._info.processor else None
        return Answers(Tokenizing.of(self._info, None), is_chat, Generation(), vision=vision, opens=self._has_images)

    def show(self, model: nn.Module) -> str | None:
        return self._answers().show(model, list(self._prompts)) if self._prompts else None

    def continue_text(self, model: Any, prompt: str, count: int, temperature: float, seed: int) -> str:
        """Return a chat model's answer, or else the prompt followed by up to `count` generated tokens."""
        answers = replace(self._answers(), generation=Generation(count, temperature))
        try:
            asked = answers.ask(prompt)
        except BadSample as error:
            raise UserError(f"input{str(error).removeprefix('it')}") from None
        torch.manual_seed(seed)  # for beams
        output = answers.answer(model, [asked], [seed])[0]["output"]
        return output if answers.is_chat else prompt + output


def _refuse_if_texts_depend_on_place(model: Any, positions: Tensor) -> None:
    config = config_of(bare_model(model))
    if config is not None and counts_places_in_row(config) and (positions[..., 1:] == 0).any():
        raise UserError(
            "the samples hold several texts each, and this model would treat a text by its place in the row. Give each "
            "text a sample of its own."
        )


def _most_tokens(model: Any, tokenizer: Any) -> int:
    """A tokenizer that the user has given may know no limit."""
    positions = getattr(text_config(bare_model(model)), "max_position_embeddings", None) or 0
    return min(positions, tokenizer.model_max_length) if positions > 0 else tokenizer.model_max_length
