"""Tiny language models, saved as the hub's are."""

TEXT = "model=huggingface model.name=saved data=text data.path=text.txt data.context=4"
WORDS = ["?", ".", "the", "quick", "brown", "fox", "jumps", "over", "lazy", "dog"]
SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}


def save_language_model(family):
    import tokenizers
    import transformers

    words = tokenizers.models.WordLevel({word: at for at, word in enumerate(WORDS)}, "?")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained("saved")
    config = transformers.AutoConfig.for_model(
        family, vocab_size=len(WORDS), intermediate_size=32, **SIZES
    )
    (model := transformers.AutoModelForCausalLM.from_config(config)).save_pretrained("saved")
    return model
