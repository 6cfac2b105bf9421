"""Test loads of token ids, whose lengths and shared prefixes are exactly as stated."""

import itertools
import math
import random
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from rowmill.engines import weights
from rowmill.engines.model_files import model_file, model_json
from rowmill.engines.tokens import context_length
from rowmill.errors import BadJob
from rowmill.types import Model


@dataclass(frozen=True)
class Vocabulary:
    model: str
    tokens: list[int]
    """The ids of ordinary text: none is special, and none was added to the tokenizer after its training."""
    context: int | None

    @classmethod
    def of(cls, name: str, revision: str | None = None) -> Self:
        """Reads a hub model's or a folder's small files, and no weights."""
        from tokenizers import Tokenizer

        folder = Path(name).expanduser()
        if folder.is_dir():
            model = Model("vllm", str(folder), is_folder=True)
        else:
            model = Model("vllm", name, weights.look_up(name, revision)["commit"])
        try:
            file = model_file(model, "tokenizer.json")
            tokenizer = Tokenizer.from_file(str(file)) if file else None
            config, generation, *namings = (
                model_json(model, f"{stem}.json")
                for stem in ("config", "generation_config", "tokenizer_config", "special_tokens_map")
            )
        except Exception as error:  # The tokenizers library raises plain Exception.
            raise BadJob(f"--model: cannot read the files of {name}: {error}. Check them, or the network.") from error
        if tokenizer is None:
            raise BadJob(f"--model: {name} has no tokenizer.json, so its tokens are not known. Name a model with one.")

        text_config = config.get("text_config") or config
        special: set[int | None] = set(tokenizer.get_added_tokens_decoder())
        for settings in (config, text_config, generation):
            special.update(_values(settings, ("_token_id", "_token_index")))
        for settings in namings:
            named = _values(settings, ("_token", "_special_tokens"))
            special.update(tokenizer.token_to_id(token) for token in named if isinstance(token, str))
        size = text_config.get("vocab_size") or math.inf
        tokens = sorted({token for token in tokenizer.get_vocab().values() if token < size and token not in special})
        return cls(name, tokens, context_length(config))


def _values(settings: dict[str, Any], endings: tuple[str, ...]) -> Iterator[Any]:
    """A special token is given as an id, a text or an object with its text, alone or in a list."""
    for name, value in settings.items():
        for one in (value if isinstance(value, list) else [value]) if name.endswith(endings) else ():
            if type(token := one.get("content") if isinstance(one, dict) else one) in (int, str):
                yield token


@dataclass(frozen=True)
class Workload:
    """The fields are the options of `rowmill workload`, which checks each by itself."""

    requests: int
    input_length: int
    output_length: int
    prefixes: int | None
    prefix_length: int | None
    output_skew: float
    max_output_length: int | None
    block_size: int
    temperature: float | None
    seed: int

    def __post_init__(self) -> None:
        if self.prefixes and not self.prefix_length:
            raise BadJob("--prefixes needs --prefix-length. Say how many tokens the requests share.")
        if (self.prefix_length or 0) >= self.input_length:
            raise BadJob(
                f"--prefix-length {self.prefix_length} leaves a request no token of its own. "
                f"Make it less than --input-length, which is {self.input_length}."
            )
        if (self.prefixes or 0) > self.requests:
            raise BadJob(f"--prefixes {self.prefixes} is more than the {self.requests} requests. Ask for fewer.")
        if self.max_output_length and not self.output_skew:
            raise BadJob("--max-output-length has no effect without --output-skew. Remove it, or add a skew.")
        if (self.max_output_length or math.inf) < self.output_length:
            raise BadJob(f"--max-output-length is less than --output-length, which is {self.output_length}. Raise it.")

    @property
    def sessions(self) -> int:
        """A session is the requests that share a prefix."""
        return (self.prefixes or 1) if self.prefix_length else self.requests

    def lines(self, vocabulary: Vocabulary) -> Iterator[dict[str, Any]]:
        """Raises BadJob at once if the model cannot take this load."""
        if vocabulary.context is None:
            raise BadJob(f"--model: {vocabulary.model} does not state its context. Give it as --max-model-len.")
        room = vocabulary.context - self.input_length
        if (longest := self.max_output_length or self.output_length) > room:
            flag = "--max-output-length" if self.max_output_length else "--output-length"
            raise BadJob(
                f"{self.input_length:,} tokens in and {longest:,} out do not fit the {vocabulary.context:,} tokens of "
                f"{vocabulary.model}'s context. Lower --input-length or {flag}."
            )
        size = len(vocabulary.tokens)
        if self.sessions > size:
            what = "prefixes" if self.prefix_length else "requests"
            raise BadJob(
                f"--{what}: {self.sessions:,} {what} need a different first token each, but {vocabulary.model} has "
                f"{size:,} ordinary tokens. Ask for at most that many."
            )
        if self.requests > self.sessions * size:
            raise BadJob(
                f"--requests: each needs a different token after its prefix, but {vocabulary.model} has {size:,} "
                f"ordinary tokens. Ask for at most {self.sessions * size:,}, or for more --prefixes."
            )
        return self._lines(vocabulary.tokens, self.max_output_length or room)

    def _lines(self, tokens: list[int], longest: int) -> Iterator[dict[str, Any]]:
        # Separate streams, so that a skew changes no prompt.
        chance, lengths = random.Random(f"{self.seed} prompts"), random.Random(f"{self.seed} lengths")
        shuffled, shared = chance.sample(tokens, len(tokens)), self.prefix_length or 0
        shared_blocks = shared // self.block_size
        own_blocks = self.input_length // self.block_size - shared_blocks
        new_blocks = itertools.count(self.sessions * shared_blocks)
        temperature = {} if self.temperature is None else {"temperature": self.temperature}
        for index in range(self.requests):
            turn, session = divmod(index, self.sessions)
            prompt = [shuffled[session]]
            if shared:
                prompt += random.Random(f"{self.seed} prefix {session}").choices(tokens, k=shared - 1)
                prompt.append(shuffled[turn])
            prompt += chance.choices(tokens, k=self.input_length - len(prompt))
            drawn = self.output_length * lengths.lognormvariate(0, self.output_skew)
            length = max(1, min(round(drawn), longest))
            yield {
                "source_index": index,
                "arrived_at": 0.0,
                "input_length": self.input_length,
                "output_length": length,
                "session_id": session,
                "runtime_block_ids": [
                    *range(session * shared_blocks, (session + 1) * shared_blocks),
                    *itertools.islice(new_blocks, own_blocks),
                ],
                "body": {"prompt": prompt, "min_tokens": length, "max_tokens": length, "ignore_eos": True}
                | temperature,
            }
