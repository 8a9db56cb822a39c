"""A loaded model."""

import importlib.metadata
import itertools
import json
import os
import random
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any

from tqdm import tqdm

from hadal import _native
from hadal._flags import to_flags
from hadal._json import Json, dump
from hadal.inputs import Conversation, Prompt, read_conversations, read_prompts
from hadal.outputs import RequestOutput, read_result
from hadal.sampling_params import SamplingParams, request_fields
from hadal.tokenizer import Tokenizer

# Python handles signals, such as Ctrl-C's, between waits.
_WAIT_MS = 50

_Params = SamplingParams | Sequence[SamplingParams] | None


def _find_program() -> str:
    """The `hadal` command of this installation, which runs the ranks of further GPUs."""
    files = importlib.metadata.files("hadal") or []
    return next((str(file.locate()) for file in files if file.name == "hadal"), "")


def _for_each(name: str, values: Sequence[Any], count: int) -> Sequence[Any]:
    if len(values) != count:
        raise ValueError(f"there are {count} prompts, but {len(values)} items in {name}")
    return values


class LLM:
    """Generates for whole batches. Threads may share it, and their prompts then share steps.

    `model` is a folder, a GGUF file or a Hub id. `options` are the flags of `hadal serve`, under
    its names or vLLM's: `max_model_len=8192` is `--max-model-len 8192`. With a `seed`, the
    requests that have none of their own get theirs from it.
    """

    def __init__(
        self, model: str | os.PathLike[str], *, seed: int | None = None, **options: object
    ) -> None:
        name = os.fspath(model)
        if str(options.get("tokenizer")) == name:
            del options["tokenizer"]
        options.pop("use_tqdm_on_load", None)  # Loading reports to the log.
        self._seeds = None if seed is None else random.Random(int(seed))
        self._request_ids = itertools.count()
        # The only lasting reference, so that no traceback keeps the model's memory.
        self._held = [_native.Model(name, to_flags(options), _find_program())]
        self._release = weakref.finalize(self, self._held.clear)
        try:
            while not self._model().await_loaded(_WAIT_MS):
                pass
        except BaseException:
            self.close()
            raise

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: _Params = None,
        *,
        use_tqdm: bool = True,
        priority: Sequence[int] | None = None,
    ) -> list[RequestOutput]:
        """Continues each text or list of token ids, and returns the results in their order.

        `sampling_params` is one for all, or one for each. Without it the server's defaults apply.
        A bad prompt raises ValueError, with its index.
        """
        bodies = read_prompts(prompts)
        if priority is not None:
            for body, value in zip(
                bodies, _for_each("priority", priority, len(bodies)), strict=True
            ):
                body["priority"] = value
        return self._run(bodies, sampling_params, use_tqdm)

    def chat(
        self,
        messages: Conversation | Iterable[Conversation],
        sampling_params: _Params = None,
        use_tqdm: bool = True,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> list[RequestOutput]:
        """Answers one conversation or each of several, and is otherwise like `generate`.

        `chat_template_kwargs={"thinking": False}` turns reasoning off.
        """
        shared = {
            "tools": tools,
            "chat_template_kwargs": chat_template_kwargs,
            "add_generation_prompt": add_generation_prompt,
            "continue_final_message": continue_final_message,
        }
        bodies = [body | shared for body in read_conversations(messages)]
        return self._run(bodies, sampling_params, use_tqdm)

    def get_tokenizer(self) -> Tokenizer:
        return Tokenizer(self._model)

    def reset_prefix_cache(self) -> bool:
        self._model().flush_cache()
        return True

    def close(self) -> None:
        """Frees the model's memory, once the calls that are running have returned."""
        self._release()

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _model(self) -> _native.Model:
        try:
            return self._held[0]
        except IndexError:
            raise RuntimeError("this LLM is closed") from None

    def _add(self, batch: _native.Batch, body: Json, params: SamplingParams | None) -> None:
        fields = {} if params is None else request_fields(params)
        if self._seeds is not None and fields.get("seed") is None:
            fields["seed"] = self._seeds.getrandbits(63)
        batch.add(dump(body | fields))

    def _run(self, bodies: list[Json], given: _Params, use_tqdm: bool) -> list[RequestOutput]:
        count = len(bodies)
        params = (
            _for_each("sampling_params", given, count)
            if isinstance(given, Sequence)
            else [given] * count
        )
        ids = [str(next(self._request_ids)) for _ in bodies]
        outputs: dict[int, RequestOutput] = {}
        with closing(_native.Batch(self._model())) as batch:
            for index, body in enumerate(bodies):
                try:
                    self._add(batch, body, params[index])
                except (TypeError, ValueError) as error:
                    raise type(error)(f"prompt {index}: {error}") from None
            with tqdm(total=count, unit="prompt", disable=not use_tqdm) as progress:
                while len(outputs) < count:
                    if ended := batch.next(_WAIT_MS):
                        index, text = ended
                        used = params[index] or SamplingParams()
                        outputs[index] = read_result(
                            ids[index], bodies[index], used, json.loads(text)
                        )
                        progress.update()
        return [outputs[index] for index in range(count)]
