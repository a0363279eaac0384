"""The default models' architectures with random weights, which cost what the real ones cost."""

from pathlib import Path

from diffusers import AutoencoderKL, DDIMScheduler, StableDiffusionPipeline, UNet2DConditionModel
from diffusers.pipelines.stable_diffusion.safety_checker import StableDiffusionSafetyChecker
from transformers import CLIPConfig, CLIPImageProcessor, CLIPTextConfig, CLIPTextModel, CLIPTokenizer

from agespan.biometrics.networks.iresnet import IResNet
from agespan.config.recipe import load_recipe

EMBEDDING_SIZE = 512


def create_iresnet_50() -> IResNet:
    return IResNet((3, 4, 14, 3), 64, EMBEDDING_SIZE)


def create_full_size_pipeline(*, with_safety_checker: bool = False) -> StableDiffusionPipeline:
    """Create Stable Diffusion 1.5 with random weights."""
    demo_directory = Path(load_recipe("demo").models.generator.source)
    text_config = CLIPTextConfig(hidden_size=768, intermediate_size=3072, num_attention_heads=12, eos_token_id=2)
    return StableDiffusionPipeline(
        unet=UNet2DConditionModel(sample_size=64, cross_attention_dim=768),
        vae=AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            block_out_channels=(128, 256, 512, 512),
            layers_per_block=2,
            sample_size=512,
        ),
        text_encoder=CLIPTextModel(text_config),
        # Prompts are padded to 77 tokens, so the size of the vocabulary changes no timing.
        tokenizer=CLIPTokenizer.from_pretrained(demo_directory / "tokenizer", model_max_length=77),
        scheduler=DDIMScheduler.from_pretrained(demo_directory / "scheduler"),
        safety_checker=create_safety_checker() if with_safety_checker else None,
        feature_extractor=CLIPImageProcessor() if with_safety_checker else None,
        requires_safety_checker=False,
    )


def create_safety_checker(layer_count: int = 24, width: int = 1024) -> StableDiffusionSafetyChecker:
    """By default a ViT-L/14. Its thresholds start at a cosine of 1, so it flags nothing."""
    vision = {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": layer_count,
        "num_attention_heads": 16,
        "patch_size": 14,
    }
    return StableDiffusionSafetyChecker(CLIPConfig(vision_config=vision, projection_dim=768))
