"""A small tokenizer like Llama 2's: it adds a BOS, marks spaces as SentencePiece does, and falls back on bytes."""

from transformers import LlamaTokenizer

WORDS = ("▁red", "▁fox", "▁runs", "▁a", "▁b")


def save_sentencepiece(folder, **settings):
    merges = list(dict.fromkeys((word[:end], word[end]) for word in WORDS for end in range(1, len(word))))
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    tokens += dict.fromkeys([*"".join(WORDS), *map("".join, merges)])
    vocabulary = {token: id for id, token in enumerate(tokens)}
    tokenizer = LlamaTokenizer(vocabulary, merges, add_bos_token=True, **settings)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|end|>"]})
    tokenizer.save_pretrained(folder)
    return folder
