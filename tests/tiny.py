"""Tiny random-weight models, built from each family's real classes and processor with nothing downloaded."""

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

CORPUS = ["Yes No yes no Yes No", "Is there a pedestrian ahead? What is this? Describe the cat and the dog. A cat."]
TEXT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
VISION = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 3, "num_attention_heads": 3}


def tokenizer(*special, **named):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        special_tokens=list(dict.fromkeys(["<pad>", "<s>", "</s>", *special, *named.values()])),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(CORPUS, trainer)
    return tf.TokenizersBackend(
        tokenizer_object=core, pad_token="<pad>", bos_token="<s>", eos_token="</s>", extra_special_tokens=named
    )


def template(image):
    return (
        "<s>{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
        "{% if part.type == 'image' %}" + image + "{% else %}{{ part.text }}{% endif %}"
        "{% endfor %}\n{{ '\n' }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
    )


def text_config(words, **changes):
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return TEXT | ids | {"vocab_size": len(words), "head_dim": 8} | changes


def randomised(cls, config, seed):
    """Weights large enough that every part matters, with none left at the zero that some start from."""
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        model = cls(config).eval()
        with torch.no_grad():
            for weight in model.parameters():
                if weight.squeeze().ndim > 1:
                    weight.normal_(0, weight[0].numel() ** -0.5)
                else:
                    weight.add_(0.2 * torch.randn_like(weight))
    return model


def idefics3(seed=0):
    markers = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    words = tokenizer("<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>", *markers)
    images = tf.Idefics3ImageProcessor(size={"longest_edge": 96}, max_image_size={"longest_edge": 32})
    processor = tf.Idefics3Processor(images, words, image_seq_len=4, chat_template=template("<image>"))
    config = tf.Idefics3Config(
        vision_config=VISION | {"image_size": 32, "patch_size": 8},
        text_config=text_config(words, model_type="llama"),
        scale_factor=2,
        image_token_id=processor.image_token_id,
        pad_token_id=0,
    )
    return randomised(tf.Idefics3ForConditionalGeneration, config, seed), processor


def vit(seed=0):
    config = tf.ViTConfig(**VISION, image_size=32, patch_size=8, hidden_dropout_prob=0.1)
    return randomised(tf.ViTModel, config, seed), tf.ViTImageProcessor(size={"height": 32, "width": 32})
