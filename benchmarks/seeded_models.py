"""Models of well-known shapes with seeded weights, and texts for them. They need no network.

A model's speed depends on its shape and on the lengths of its inputs, which are real here. Its answers mean nothing.
"""

import random
import string
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

ENCODERS: dict[str, dict[str, Any]] = {
    "BERT-base": {},
    "MiniLM-L6": {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6},
    "tiny": {"hidden_size": 24, "intermediate_size": 48, "num_hidden_layers": 1},
}
DECODERS: dict[str, dict[str, Any]] = {
    "Llama-3.2-1B": {
        "vocab_size": 128_256,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
    },
    "tiny": {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2},
}
_BERT_SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
_BERT_WORDS = 30_522 - len(_BERT_SPECIAL)


def words(count: int) -> list[str]:
    """Each is one token. A longer list starts with the shorter one."""
    chance = random.Random(0)
    found: dict[str, None] = {}
    while len(found) < count:
        found["".join(chance.choices(string.ascii_lowercase, k=chance.randint(3, 6)))] = None
    return list(found)


def texts(lengths: list[int]) -> list[str]:
    """Distinct texts of these numbers of tokens, without the special ones."""
    chance, vocabulary = random.Random(1), words(_BERT_WORDS)
    return [" ".join(chance.choices(vocabulary, k=length)) for length in lengths]


def save_classifier(folder: Path, shape: str, dtype: str) -> Path:
    return _save_bert(folder, transformers.AutoModelForSequenceClassification, shape, dtype)


def save_embedder(folder: Path, shape: str, dtype: str) -> Path:
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.base.modules import Transformer
    from sentence_transformers.sentence_transformer.modules import Normalize, Pooling

    encoder = Transformer(str(_save_bert(folder / "encoder", transformers.AutoModel, shape, dtype)))
    modules = [encoder, Pooling(encoder.config.hidden_size), Normalize()]
    SentenceTransformer(modules=modules, device="cpu").save(str(folder), create_model_card=False)
    return folder


def save_decoder(folder: Path, shape: str, dtype: str, device: str) -> Path:
    """Its weights are drawn on the device, since a billion take a CPU a while."""
    config = transformers.LlamaConfig(**DECODERS[shape], tie_word_embeddings=True, pad_token_id=0, bos_token_id=None)
    config.eos_token_id = 1
    vocabulary = _numbered(["<pad>", "</s>", *words(config.vocab_size - 2)])
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<pad>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>", eos_token="</s>")
    tokenizer.save_pretrained(folder)
    with torch.device(device):
        return _save(folder, transformers.AutoModelForCausalLM, config, dtype)


def _save_bert(folder: Path, auto_class: Any, shape: str, dtype: str) -> Path:
    vocabulary = _numbered([*_BERT_SPECIAL, *words(_BERT_WORDS)])
    transformers.BertTokenizer(vocabulary, model_max_length=512).save_pretrained(folder)
    # With the usual 0.02, all texts get nearly the same answer, and a check could not tell rows apart.
    return _save(folder, auto_class, transformers.BertConfig(**ENCODERS[shape], initializer_range=0.04), dtype)


def _save(folder: Path, auto_class: Any, config: Any, dtype: str) -> Path:
    torch.manual_seed(0)
    auto_class.from_config(config, dtype=getattr(torch, dtype)).save_pretrained(folder)
    return folder


def _numbered(tokens: list[str]) -> dict[str, int]:
    return {token: number for number, token in enumerate(tokens)}
