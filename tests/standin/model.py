"""A model folder with a configuration and a tokenizer, and no weights."""

import json

CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 8192,
    "vocab_size": 97,
    "tie_word_embeddings": True,
    "torch_dtype": "bfloat16",
}
TOKENS = ["?", "\n", *map(chr, range(32, 127))]
"""The text of each token id."""


def write_model(folder):
    """One token for each printable ASCII character, so a prompt's length is its token count."""
    vocabulary = ["<unk>", *TOKENS[1:]]
    files = {
        "config.json": CONFIG,
        "tokenizer_config.json": {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "unk_token": "<unk>",
            "chat_template": "{% for message in messages %}{{ message.content }}{% endfor %}",
        },
        "tokenizer.json": {
            "version": "1.0",
            "added_tokens": [],
            "decoder": {"type": "Fuse"},
            "model": {
                "type": "BPE",
                "unk_token": "<unk>",
                "vocab": {token: index for index, token in enumerate(vocabulary)},
                "merges": [],
            },
        },
    }
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder
