"""Tiny random-weight models, built from each family's real classes and processor with nothing downloaded."""

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers.utils import is_torchvision_greater_or_equal

HAS_LANCZOS = is_torchvision_greater_or_equal("0.27")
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


def template(image, video=None):
    of_video = "{% elif part.type == 'video' %}" + video if video else ""
    return (
        "<s>{% for m in messages %}{{ m.role }}: {% for part in m.content %}"
        "{% if part.type == 'image' %}" + image + of_video + "{% else %}{{ part.text }}{% endif %}"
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
            for name, weight in model.named_parameters():
                if ".experts." in name:
                    weight.normal_(0, weight.shape[-1] ** -0.5)
                elif weight.squeeze().ndim > 1:
                    weight.normal_(0, weight[0].numel() ** -0.5)
                else:
                    weight.add_(0.2 * torch.randn_like(weight))
    return model


PATCHES = VISION | {"image_size": 32, "patch_size": 8}
SQUARE = {"height": 32, "width": 32}
MARKERS = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
PINPOINTS = [[32, 64], [64, 32], [64, 64], [32, 96], [96, 32], [64, 96]]


def vlm(name, processor, vision, text="llama", seed=0, text_changes=None, **options):
    """`name` is the prefix of the family's classes."""
    words = processor.tokenizer
    config = getattr(tf, f"{name}Config")(
        vision_config=vision, text_config=text_config(words, model_type=text, **text_changes or {}), **options
    )
    return randomised(getattr(tf, f"{name}ForConditionalGeneration"), config, seed), processor


def _tiles(name, seed, *video):
    words = tokenizer("<fake_token_around_image>", "<image>", "<end_of_utterance>", "<global-img>", *MARKERS)
    # It is the class that AutoProcessor chooses, so that a saved model loads as the same one.
    image_processor = getattr(tf, f"{name}ImageProcessor" if HAS_LANCZOS else f"{name}ImageProcessorPil")
    images = image_processor(size={"longest_edge": 96}, max_image_size={"longest_edge": 32})
    processor = getattr(tf, f"{name}Processor")(
        images, words, *video, image_seq_len=4, chat_template=template("<image>", "<video>" if video else None)
    )
    ids = {"image_token_id": processor.image_token_id, "pad_token_id": 0}
    return vlm(name, processor, PATCHES, seed=seed, scale_factor=2, **ids)


def idefics3(seed=0):
    return _tiles("Idefics3", seed)


def smolvlm(seed=0):
    return _tiles(
        "SmolVLM",
        seed,
        tf.SmolVLMVideoProcessor(size={"longest_edge": 32}, max_image_size={"longest_edge": 32}, fps=1, num_frames=6),
    )


def idefics2(split=False):
    words = tokenizer("<fake_token_around_image>", "<image>", "<end_of_utterance>")
    images = tf.Idefics2ImageProcessor(size={"longest_edge": 60, "shortest_edge": 20}, do_image_splitting=split)
    processor = tf.Idefics2Processor(images, words, image_seq_len=3, chat_template=template("<image>"))
    perceiver = {"hidden_size": 32, "resampler_n_latents": 3, "resampler_depth": 1, "resampler_head_dim": 4}
    options = {"perceiver_config": perceiver, "image_token_id": processor.image_token_id}
    return vlm("Idefics2", processor, PATCHES | {"image_size": 64}, "mistral", **options)


def _clip_vlm(name, images, **options):
    processor = getattr(tf, f"{name}Processor")(
        images, tokenizer("<image>"), 8, "default", template("<image>"), num_additional_image_tokens=1
    )
    vision = PATCHES | {"model_type": "clip_vision_model"}
    return vlm(name, processor, vision, image_token_index=processor.image_token_id, **options)


def llava(pad=False):
    return _clip_vlm("Llava", tf.LlavaImageProcessor(size={"shortest_edge": 32}, crop_size=SQUARE, do_pad=pad))


def llava_next():
    images = tf.LlavaNextImageProcessor(size={"shortest_edge": 32}, crop_size=SQUARE, image_grid_pinpoints=PINPOINTS)
    return _clip_vlm("LlavaNext", images, image_grid_pinpoints=PINPOINTS)


def llava_onevision(budget=9):
    images = tf.LlavaOnevisionImageProcessor(size=SQUARE, image_grid_pinpoints=PINPOINTS)
    limit = {"vision_aspect_ratio": f"anyres_max_{budget}"}
    processor = tf.LlavaOnevisionProcessor(
        images,
        tokenizer("<image>", "<video>"),
        tf.LlavaOnevisionVideoProcessor(size=SQUARE),
        16,
        "full",
        template("<image>", "<video>"),
        **limit,
    )
    ids = {"image_token_index": processor.image_token_id, "video_token_index": processor.video_token_id}
    vision = PATCHES | {"model_type": "siglip_vision_model"}
    return vlm("LlavaOnevision", processor, vision, "qwen2", image_grid_pinpoints=PINPOINTS, **limit, **ids)


def _qwen(name, text, vision, **text_changes):
    tokens = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    words = tokenizer(*(f"<|{token}|>" for token in tokens.values()))
    images = tf.Qwen2VLImageProcessor(patch_size=4, size={"shortest_edge": 64, "longest_edge": 2000})
    third = name.startswith("Qwen3")
    limits = {"shortest_edge": 64, "longest_edge": 6000 if third else 1000}
    videos = tf.Qwen3VLVideoProcessor if third else tf.Qwen2VLVideoProcessor
    video = videos(patch_size=4, size=limits, cap_pixels_per_frame=False)
    marks = [f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video")]
    processor = getattr(tf, "Qwen3VLProcessor" if third else f"{name}Processor")(
        images, words, video, chat_template=template(*marks)
    )
    ids = {f"{role}_token_id": words.convert_tokens_to_ids(f"<|{token}|>") for role, token in tokens.items()}
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
    vision = {"depth": 3, "num_heads": 3, "patch_size": 4} | vision
    return vlm(name, processor, vision, text, text_changes=rope | text_changes, **ids)


def qwen2_vl():
    return _qwen("Qwen2VL", "qwen2_vl_text", {"embed_dim": 24, "hidden_size": 32})


QWEN = {"hidden_size": 24, "intermediate_size": 40, "out_hidden_size": 32}
TWO_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
DEEPSTACK = QWEN | {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}


def qwen2_5_vl():
    return _qwen("Qwen2_5_VL", "qwen2_5_vl_text", QWEN | {"window_size": 24, "fullatt_block_indexes": [2]})


def qwen3_vl():
    return _qwen("Qwen3VL", "qwen3_vl_text", DEEPSTACK)


def qwen3_vl_moe():
    return _qwen("Qwen3VLMoe", "qwen3_vl_moe_text", DEEPSTACK, num_experts=6, **TWO_EXPERTS)


def qwen3_5_moe():
    return qwen3_5("Qwen3_5Moe", "qwen3_5_moe_text", num_experts=6, shared_expert_intermediate_size=16, **TWO_EXPERTS)


def qwen3_5(name="Qwen3_5", text="qwen3_5_text", **experts):
    linear = {
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
    }
    kinds = ["linear_attention", "full_attention"] * 2
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
    vision = QWEN | {"num_position_embeddings": 16}
    return _qwen(name, text, vision, layer_types=kinds, rope_parameters=rope, **linear, **experts)


def glm4v_moe():
    """Its first block is dense. The others choose within two of four groups, with a bias."""
    groups = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.5}
    model, processor = glm4v("Glm4vMoe", "glm4v_moe_text", partial_rotary_factor=1.0, **groups, **TWO_EXPERTS)
    for number, block in enumerate(model.model.language_model.layers[1:]):
        block.mlp.gate.e_score_correction_bias.normal_(0, 0.3, generator=torch.Generator().manual_seed(number))
    return model, processor


def glm4v(name="Glm4v", text="glm4v_text", **experts):
    marks = {"image": "image", "video": "video", "image_start": "begin_of_image", "image_end": "end_of_image"}
    marks |= {"video_start": "begin_of_video", "video_end": "end_of_video"}
    words = tokenizer(*(f"<|{mark}|>" for mark in marks.values()))
    images = tf.Glm4vImageProcessor(patch_size=4, size={"shortest_edge": 128, "longest_edge": 4000})
    chat = template("<|begin_of_image|><|image|><|end_of_image|>", "<|begin_of_video|><|video|><|end_of_video|>")
    processor = tf.Glm4vProcessor(
        images, words, tf.Glm4vVideoProcessor(patch_size=4, size={"shortest_edge": 128, "longest_edge": 6000}), chat
    )
    ids = {f"{role}_token_id": words.convert_tokens_to_ids(f"<|{mark}|>") for role, mark in marks.items()}
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
    vision = QWEN | {"depth": 3, "num_heads": 3, "patch_size": 4, "image_size": 32}
    return vlm(name, processor, vision, text, text_changes=rope | experts, **ids)


def gemma4_moe():
    return gemma4(enable_moe_block=True, num_experts=6, top_k_experts=2, moe_intermediate_size=16)


def gemma4(**experts):
    marks = {"boi": "<|image>", "eoi": "<image|>", "image": "<|image|>", "audio": "<|audio|>", "boa": "<|audio>"}
    words = tokenizer("<|video|>", eoa_token="<audio|>", **{f"{role}_token": mark for role, mark in marks.items()})
    images = tf.Gemma4ImageProcessor(patch_size=4, pooling_kernel_size=2, max_soft_tokens=70)
    others = (
        tf.Gemma4AudioFeatureExtractor(),
        images,
        words,
        tf.Gemma4VideoProcessor(patch_size=4, pooling_kernel_size=2, num_frames=4),
    )
    processor = tf.Gemma4Processor(*others, template("<|image|>", "<|video|>"))
    ids = {f"{role}_token_id": words.convert_tokens_to_ids(marks[role]) for role in ("boi", "eoi", "image")}
    ids["video_token_id"] = processor.video_token_id
    vision = VISION | {"num_key_value_heads": 3, "head_dim": 8, "patch_size": 4, "pooling_kernel_size": 2}
    text = {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 16, "num_kv_shared_layers": 1}
    text |= {"vocab_size_per_layer_input": len(words), "hidden_size_per_layer_input": 4, "global_head_dim": 8}
    return vlm("Gemma4", processor, vision | {"position_embedding_size": 64}, "gemma4_text", 0, text | experts, **ids)


def llama4():
    marks = ["image", "image_start", "image_end", "patch", "tile_x_separator", "tile_y_separator"]
    words = tokenizer(*(f"<|{mark}|>" for mark in marks))
    processor = tf.Llama4Processor(tf.Llama4ImageProcessor(size=SQUARE), words, 8, chat_template=template("<|image|>"))
    processor.image_processor.max_patches = 4
    vision = PATCHES | {"intermediate_size": 96, "vision_output_dim": 20, "projector_input_dim": 20}
    text = {"intermediate_size_mlp": 48, "num_local_experts": 4, "interleave_moe_layer_step": 2}
    roles = {"boi": "image_start", "eoi": "image_end", "image": "patch"}
    ids = {f"{role}_token_index": words.convert_tokens_to_ids(f"<|{mark}|>") for role, mark in roles.items()}
    return vlm("Llama4", processor, vision | {"projector_output_dim": 20}, "llama4_text", 0, text, **ids)


def lfm2_vl():
    tiles = [f"<|img_row_{row}_col_{column}|>" for row in range(1, 5) for column in range(1, 5)]
    words = tokenizer("<image>", "<|image_start|>", "<|image_end|>", "<|img_thumbnail|>", *tiles)
    sizes = {"tile_size": 32, "encoder_patch_size": 8, "min_image_tokens": 2, "max_image_tokens": 4, "max_tiles": 4}
    processor = tf.Lfm2VlProcessor(tf.Lfm2VlImageProcessor(**sizes), words, template("<image>"))
    vision = VISION | {
        "model_type": "siglip2_vision_model",
        "patch_size": 8,
        "num_patches": 16,
        "vision_use_head": False,
    }
    text = {"layer_types": ["conv", "full_attention"] * 2, "block_auto_adjust_ff_dim": False}
    return vlm(
        "Lfm2Vl", processor, vision, "lfm2", 0, text, image_token_id=processor.image_token_id, projector_hidden_size=16
    )


def molmo2():
    marks = ["im_patch", "im_col", "im_start", "low_res_im_start", "frame_start", "im_end", "frame_end", "im_low"]
    words = tokenizer("<|image|>", "<|video|>", *(f"<{mark}>" for mark in marks))
    images = tf.Molmo2ImageProcessor(size=SQUARE, patch_size=4, max_crops=4, overlap_margins=[2, 2])
    processor = tf.Molmo2Processor(
        images,
        tf.Molmo2VideoProcessor(size=SQUARE, patch_size=4, do_rescale=True),
        words,
        template("<|image|>", "<|video|>"),
    )
    heads = {"num_attention_heads": 3, "num_key_value_heads": 3, "head_dim": 8}
    adapter = heads | {
        "hidden_size": 24,
        "intermediate_size": 40,
        "text_hidden_size": 32,
        "vision_feature_layer": [-1, -2],
    }
    vision = VISION | heads | {"image_size": [32, 32], "patch_size": 4}
    roles = {"image_patch_id": "im_patch", "image_start_token_id": "im_start", "image_end_token_id": "im_end"}
    ids = {role: words.convert_tokens_to_ids(f"<{mark}>") for role, mark in roles.items()}
    return vlm("Molmo2", processor, vision, "molmo2_text", adapter_config=adapter, **ids)


def aya_vision():
    marks = ["<|START_OF_IMG|>", "<|END_OF_IMG|>", "<|IMG_PATCH|>", "<|IMG_LINE_BREAK|>"]
    words, images = tokenizer("<image>", *marks), tf.GotOcr2ImageProcessor(size=SQUARE, max_patches=4)
    processor = tf.AyaVisionProcessor(images, words, 16, 32, chat_template=template("<image>"))
    vision = PATCHES | {"model_type": "siglip_vision_model", "vision_use_head": False}
    return vlm("AyaVision", processor, vision, "cohere2", image_token_index=processor.image_token_id)


def internvl():
    named = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
    words, images = tokenizer(**named, video_token="<video>"), tf.GotOcr2ImageProcessor(size=SQUARE, max_patches=6)
    processor = tf.InternVLProcessor(
        images, words, tf.InternVLVideoProcessor(size=SQUARE), 4, template("<IMG_CONTEXT>", "<video>")
    )
    return vlm("InternVL", processor, PATCHES, "qwen2", image_token_id=processor.image_token_id)


def ovis2():
    indicators = ["<IMG_START>", "<IMG_GRID>", "<IMG_COL>", "<IMG_ROW>", "<IMG_END>"]
    words = tokenizer("<image>", "<IMG_ATOM>", *indicators)
    images = tf.Ovis2ImageProcessor(size=SQUARE, crop_to_patches=True, max_patches=6)
    processor = tf.Ovis2Processor(images, words, template("<image>"), image_seq_length=4)
    ids = {
        "image_token_id": words.convert_tokens_to_ids("<IMG_ATOM>"),
        "visual_indicator_token_ids": words.convert_tokens_to_ids(indicators),
    }
    vision = PATCHES | {"vocab_size": 20, "hidden_stride": 2}
    return vlm("Ovis2", processor, vision, "qwen2", hidden_size=32, vocab_size=len(words), **ids)


def paligemma():
    images = tf.SiglipImageProcessor(size=SQUARE)
    images.image_seq_length = 16
    processor = tf.PaliGemmaProcessor(images, tokenizer(image_token="<image>"))
    vision = PATCHES | {"model_type": "siglip_vision_model", "vision_use_head": False}
    options = {"image_token_index": processor.image_token_id, "projection_dim": 32, "hidden_size": 32}
    return vlm("PaliGemma", processor, vision, "gemma", **options)


def gemma3(crops=False):
    words = tokenizer(boi_token="<start_of_image>", eoi_token="<end_of_image>", image_token="<image_soft_token>")
    processor = tf.Gemma3Processor(tf.Gemma3ImageProcessor(size=SQUARE), words, template("<start_of_image>"), 4)
    if crops:
        processor.images_kwargs = processor.images_kwargs | {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 16}
    ids = {f"{role}_token_index": getattr(words, f"{role}_token_id") for role in ("boi", "eoi", "image")}
    # The window is shorter than the prompts, so that the cache drops keys.
    windows = {"sliding_window": 16, "layer_types": ["sliding_attention"] * 2 + ["full_attention", "sliding_attention"]}
    return vlm("Gemma3", processor, PATCHES, "gemma3_text", text_changes=windows, mm_tokens_per_image=4, **ids)


def mistral3():
    images = tf.PixtralImageProcessor(size={"longest_edge": 48}, patch_size=4)
    words = tokenizer("[IMG]", "[IMG_BREAK]", "[IMG_END]")
    processor = tf.PixtralProcessor(images, words, 4, 2, template("[IMG]"))
    vision = VISION | {"model_type": "pixtral", "image_size": 48, "patch_size": 4, "head_dim": 8}
    return vlm("Mistral3", processor, vision, "mistral", image_token_index=processor.image_token_id)


def mllama():
    words = tokenizer("<|image|>", "<|python_tag|>")
    processor = tf.MllamaProcessor(tf.MllamaImageProcessor(size=SQUARE), words, template("<|image|>"))
    vision = {name: value for name, value in PATCHES.items() if name != "num_attention_heads"} | {
        "attention_heads": 3,
        "num_hidden_layers": 2,
        "num_global_layers": 1,
        "intermediate_layers_indices": [0],
        "vision_output_dim": 48,
    }
    changes = {"cross_attention_layers": [2]}
    return vlm("Mllama", processor, vision, "mllama_text_model", 0, changes, image_token_index=processor.image_token_id)


def blip2():
    words = tokenizer()
    processor = tf.Blip2Processor(tf.BlipImageProcessor(size=SQUARE), words, num_query_tokens=3)
    options = {"num_query_tokens": 3, "image_token_index": words.convert_tokens_to_ids("<image>")}
    changes = {"ffn_dim": 48, "word_embed_proj_dim": 32}
    return vlm("Blip2", processor, PATCHES, "opt", 0, changes, qformer_config=VISION, **options)


def vit(seed=0):
    config = tf.ViTConfig(**PATCHES, hidden_dropout_prob=0.1)
    return randomised(tf.ViTModel, config, seed), tf.ViTImageProcessor(size=SQUARE)


def dinov2(name="Dinov2"):
    images = tf.BitImageProcessor(size={"shortest_edge": 40}, crop_size=SQUARE)
    return randomised(getattr(tf, f"{name}Model"), getattr(tf, f"{name}Config")(**PATCHES), 0), images


def dinov2_with_registers():
    return dinov2("Dinov2WithRegisters")


def clip():
    images = tf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=SQUARE)
    return randomised(tf.CLIPVisionModelWithProjection, tf.CLIPVisionConfig(**PATCHES), 0), images


def siglip():
    """Its patches leave pixels over, as those of the 384-pixel checkpoints do."""
    images = tf.SiglipImageProcessor(size={"height": 38, "width": 38})
    return randomised(tf.SiglipVisionModel, tf.SiglipVisionConfig(**PATCHES | {"image_size": 38}), 0), images


def language_model(kind="llama", seed=0, **changes):
    words = tokenizer()
    words.chat_template = (
        "<s>{% for m in messages %}{{ m.role + ': ' + m.content + '\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    config = tf.AutoConfig.for_model(kind, **text_config(words, **changes))
    return randomised(tf.AutoModelForCausalLM._model_mapping[type(config)], config, seed), words


def dual_encoder():
    words = tokenizer()
    text = VISION | {"vocab_size": len(words), "bos_token_id": 1, "eos_token_id": 2}
    both = randomised(tf.CLIPModel, tf.CLIPConfig(vision_config=PATCHES, text_config=text), 0)
    return both, tf.CLIPProcessor(clip()[1], words)
