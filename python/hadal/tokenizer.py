"""The model's tokenizer and chat format, under the names that transformers gives them."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, overload

from hadal import _native
from hadal._json import Json, dump
from hadal.inputs import Conversation


class Tokenizer:
    """Comes from `LLM.get_tokenizer`, and works until that model is closed."""

    def __init__(self, model: Callable[[], _native.Model]) -> None:
        self._model = model

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        return self._tokenize({"prompt": text, "add_special_tokens": add_special_tokens})

    def decode(self, token_ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        body = {"tokens": token_ids, "skip_special_tokens": skip_special_tokens}
        return str(json.loads(self._model().detokenize(dump(body)))["prompt"])

    @overload
    def apply_chat_template(
        self, conversation: Conversation, *, tokenize: Literal[True] = True, **options: Any
    ) -> list[int]: ...

    @overload
    def apply_chat_template(
        self, conversation: Conversation, *, tokenize: Literal[False], **options: Any
    ) -> str: ...

    def apply_chat_template(
        self,
        conversation: Conversation,
        *,
        tokenize: bool = True,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        **options: Any,
    ) -> list[int] | str:
        """The prompt that `LLM.chat` would use. `options` are its `chat_template_kwargs`."""
        tokens = self._tokenize(
            {
                "messages": conversation,
                "tools": tools,
                "add_generation_prompt": add_generation_prompt,
                "continue_final_message": continue_final_message,
                "chat_template_kwargs": options,
            }
        )
        return tokens if tokenize else self.decode(tokens)

    def _tokenize(self, body: Json) -> list[int]:
        return list(json.loads(self._model().tokenize(dump(body)))["tokens"])
