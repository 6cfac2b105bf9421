"""Small models of real architectures, with seeded weights and a tokenizer made here. They need no network."""

import random
import string

import tokenizers
import torch
import transformers

PAD, END, IMAGE = "<pad>", "</s>", "<image>"
# Large weights make each token depend on all before it.
SMALL = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "initializer_range": 0.2,
}
SMALL_VISION = SMALL | {"image_size": 32, "patch_size": 8}
_IMAGE_CHAT = (
    "{% for message in messages %}{% for part in message.content %}"
    "{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endfor %}"
)


def tokenizer():
    """A token for each printable ASCII character, so an answer's text tells its tokens."""
    characters = [*string.ascii_letters, *string.digits, *string.punctuation, "Ġ"]  # The last is a space.
    vocabulary = {token: number for number, token in enumerate([PAD, END, *characters])}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token=PAD, eos_token=END, extra_special_tokens=[IMAGE]
    )


def texts(count, shortest=3, longest=60):
    chance = random.Random(0)
    lengths = [chance.randint(shortest, longest) for _ in range(count)]
    return [
        f"{''.join(chance.choices(string.ascii_lowercase + '    ', k=length - 2)):x^{length}}" for length in lengths
    ]


def text_config(family, **settings):
    tokens = tokenizer()
    special = {"pad_token_id": tokens.pad_token_id, "eos_token_id": tokens.eos_token_id, "bos_token_id": None}
    return transformers.AutoConfig.for_model(family, **{"vocab_size": len(tokens)} | special | settings)


def save(folder, auto_class, config, processor=None, dtype=torch.float32):
    torch.manual_seed(0)
    auto_class.from_config(config).to(dtype).save_pretrained(folder)
    (processor or tokenizer()).save_pretrained(folder)
    return folder


def decoder(folder, dtype=torch.float32, **settings):
    config = text_config("llama", **SMALL | {"num_key_value_heads": 1} | settings)
    return save(folder, transformers.AutoModelForCausalLM, config, dtype=dtype)


def encoder_decoder(folder):
    sizes = {"d_model": 64, "d_kv": 32, "d_ff": 128, "num_layers": 2, "num_heads": 2, "initializer_factor": 2.0}
    return save(folder, transformers.AutoModelForSeq2SeqLM, text_config("t5", decoder_start_token_id=0, **sizes))


def vision_decoder(folder):
    tokens = tokenizer()
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**SMALL_VISION),
        text_config=text_config("llama", **SMALL),
        image_token_index=tokens.convert_tokens_to_ids(IMAGE),
    )
    processor = transformers.LlavaProcessor(
        transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32),
        tokens,
        patch_size=SMALL_VISION["patch_size"],
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=_IMAGE_CHAT,
    )
    return save(folder, transformers.AutoModelForImageTextToText, config, processor)


def classifier(folder, **settings):
    config = text_config("bert", num_labels=3, **SMALL | settings)
    return save(folder, transformers.AutoModelForSequenceClassification, config)


def encoder(folder):
    return save(folder, transformers.AutoModel, text_config("bert", **SMALL))


def sentence_encoder(folder):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.base.modules import Dense, Transformer
    from sentence_transformers.sentence_transformer.modules import Pooling

    width = SMALL["hidden_size"]
    modules = [Transformer(str(encoder(folder / "encoder"))), Pooling(width), Dense(width, 16)]
    SentenceTransformer(modules=modules, device="cpu").save(str(folder), create_model_card=False)
    return folder


def reranker(folder):
    config = text_config("bert", num_labels=1, **SMALL)
    return save(folder, transformers.AutoModelForSequenceClassification, config)


def image_classifier(folder):
    config, processor = transformers.ViTConfig(num_labels=3, **SMALL_VISION), transformers.ViTImageProcessorPil(size=32)
    return save(folder, transformers.AutoModelForImageClassification, config, processor)


def whisper(folder):
    sizes = {"d_model": 64, "max_target_positions": 12, "init_std": 0.3, "begin_suppress_tokens": None}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 1, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 64}
    config = text_config("whisper", decoder_start_token_id=0, **sizes)
    save(folder, transformers.AutoModelForSpeechSeq2Seq, config)
    transformers.WhisperFeatureExtractor().save_pretrained(folder)
    # Seeded weights would seldom end a text.
    ends = {"eos_token_id": config.eos_token_id, "forced_eos_token_id": config.eos_token_id}
    transformers.GenerationConfig(decoder_start_token_id=0, pad_token_id=0, **ends).save_pretrained(folder)
    return folder
