"""Tiny random SigLIP and CLIP models in transformers' format, which need no download."""

import string

import torch

MEAN = [0.4, 0.5, 0.6]
STD = [0.3, 0.4, 0.5]


def write_tiny_vision_language_model(directory, model_type="siglip", image_size=32, seed=0):
    """Write both towers and a lower-case character tokenizer; return the model's name.

    Patches have 8 pixels, texts 32 tokens, and embeddings 32 features (24 for "clip").
    """
    import transformers
    from tokenizers import Tokenizer, models, processors

    tokens = ["<pad>", "<eos>", "<unk>", *string.ascii_lowercase, *string.digits, *" .,-"]
    vocabulary = {token: index for index, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    tokenizer.post_processor = processors.TemplateProcessing(
        single="$A <eos>", special_tokens=[("<eos>", 1)]
    )
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>"
    ).save_pretrained(directory)
    tower = {
        "hidden_size": 32,
        "intermediate_size": 56,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
    }
    projection = {"projection_dim": 24} if model_type == "clip" else {}
    token_ids = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 1}
    text_config = {"vocab_size": len(tokens), "max_position_embeddings": 32, **token_ids}
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=tower | text_config | projection,
        vision_config=tower | {"image_size": image_size, "patch_size": 8},
        **projection,
    )
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(seed)
        model = transformers.AutoModel.from_config(config)
        for parameter in model.parameters():  # so that no two biases or norms are equal
            parameter += 0.02 * torch.randn_like(parameter)
        model.logit_scale.fill_(4.0)
    transformers.logging.disable_progress_bar()
    model.save_pretrained(directory)
    (directory / "preprocessor_config.json").write_text(
        f'{{"image_mean": {MEAN}, "image_std": {STD}}}'
    )
    (directory / "README.md").write_text("---\nlicense: mit\n---\n")
    return str(directory)


def write_color_model(directory, colors):
    """Write a tiny SigLIP that matches names to patches of colour; random texts get no prior.

    `colors` has the red, green and blue of each name, from 0 to 1.
    """
    import transformers

    model_name = write_tiny_vision_language_model(directory)
    model = transformers.AutoModel.from_pretrained(model_name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_name)
    prompts = [f"a photo of a {name}." for name in colors]
    ids = tokenizer(prompts, padding="max_length", max_length=32, return_tensors="pt")["input_ids"]
    tints = (30 + 190 * torch.tensor(list(colors.values()))) / 255
    pixels = ((tints - torch.tensor(MEAN)) / torch.tensor(STD))[:, :, None, None]
    model.logit_scale.requires_grad_(False).fill_(2.5)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3)
    torch.manual_seed(0)
    for _ in range(200):
        noise = 0.1 * torch.randn(len(colors), 3, 32, 32)
        logits = model(input_ids=ids, pixel_values=pixels + noise).logits_per_image
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(logits, torch.arange(len(colors))).backward()
        optimizer.step()
    model.save_pretrained(directory)
    return model_name
