"""`choices`: the labels' probabilities, read off the model's next token."""

import math
from collections.abc import Sequence

import torch
import transformers

from rowmill.engines.choices.tree import LabelTree, Node, Walk, texts_to_tokenize
from rowmill.engines.labels import OVERFLOW
from rowmill.engines.transformers.checkpoint import Checkpoint
from rowmill.engines.transformers.generation import Generator
from rowmill.engines.transformers.options import Options
from rowmill.engines.transformers.runner import OnReply, Row
from rowmill.engines.transformers.sizing import BatchLimits
from rowmill.errors import RowError
from rowmill.job.settings import ImageSettings, RequestSettings
from rowmill.types import Reply

# With no tokens to generate, a CPU is fastest on batches whose activations stay in its caches.
_MAX_CPU_TOKENS = 2048


class Chooser(Generator):
    def __init__(
        self, checkpoint: Checkpoint, requests: RequestSettings, options: Options, images: ImageSettings
    ) -> None:
        tokenizer, texts = checkpoint.tokenizer, texts_to_tokenize(requests.choices)
        tokens = dict(zip(texts, tokenizer(texts, add_special_tokens=False)["input_ids"], strict=True))
        self._tree = tree = LabelTree(requests.choices, tokens, tokenizer.unk_token_id)
        tree.cut({node: tokenizer.decode(node.path) for node in tree.lone_starts()})
        super().__init__(checkpoint, requests.with_max_tokens(tree.depth()), options, images)
        # As BART does, a model may have to write a start token before any text.
        settings = checkpoint.network.generation_config
        self._start = () if settings.forced_bos_token_id is None else (settings.forced_bos_token_id,)
        settings.forced_bos_token_id = None

    def limits(self) -> BatchLimits:
        limits = super().limits()
        if self.checkpoint.device.type == "cpu" and not self.requests.has_images:
            return BatchLimits(limits.rows, min(self.tokens_that_fit(), _MAX_CPU_TOKENS), padding=0.05, free_padding=32)
        return limits

    def run(self, rows: list[Row], on_reply: OnReply) -> Sequence[Reply | RowError]:
        walks, lengths, passes = [Walk(self._tree) for _ in rows], [0] * len(rows), [0] * len(rows)
        overflowed: set[int] = set()
        while asked := [
            (at, node) for at, walk in enumerate(walks) if at not in overflowed for node in walk.next_nodes()
        ]:
            for start in range(0, len(asked), len(rows)):
                batch = asked[start : start + len(rows)]
                logprobs, prompts = self._next_token([rows[at] for at, _ in batch], [node for _, node in batch])
                for (at, node), of_children, prompt in zip(batch, logprobs, prompts, strict=True):
                    walks[at].record(node, of_children)
                    lengths[at], passes[at] = lengths[at] + len(prompt) + len(node.path), passes[at] + 1
                    if any(map(math.isnan, of_children)):
                        overflowed.add(at)
        return [
            RowError(*OVERFLOW) if at in overflowed else _reply(walk, lengths[at], passes[at])
            for at, walk in enumerate(walks)
        ]

    def run_worst_case(self, rows: list[Row]) -> None:
        self.run(rows, lambda row, reply: None)

    def _next_token(self, rows: list[Row], nodes: list[Node]) -> tuple[list[list[float]], list[list[int]]]:
        """The log probabilities of each node's children, and each prompt's tokens. The nodes are of one depth.

        `generate` knows how to feed any kind of model, and is left only the node's path to write.
        """
        inputs, prompts = self._prompts.batch([row.prompt for row in rows])
        paths = [(*self._start, *node.path) for node in nodes]
        seen: list[torch.Tensor] = []

        def lead(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            step = len(seen)
            seen.append(scores)
            if step == len(paths[0]):
                return scores
            tokens = torch.tensor([[path[step]] for path in paths], device=scores.device)
            return torch.zeros_like(scores).scatter_(1, tokens, 1.0)

        self.checkpoint.network.generate(
            **inputs,
            max_new_tokens=len(paths[0]) + 1,
            use_cache=bool(paths[0]),
            logits_processor=transformers.LogitsProcessorList([lead]),
        )
        lines = [line for line, node in enumerate(nodes) for _ in node.children]
        logprobs = seen[-1].float().log_softmax(dim=1)
        values = iter(logprobs[lines, [token for node in nodes for token in node.children]].tolist())
        return [[next(values) for _ in node.children] for node in nodes], prompts


def _reply(walk: Walk, prompt_tokens: int, passes: int) -> Reply | RowError:
    try:
        return Reply(walk.choice(), prompt_tokens, passes)
    except RowError as error:
        return error
