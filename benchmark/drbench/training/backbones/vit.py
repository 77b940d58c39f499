"""timm's VisionTransformer as a backbone."""

import torch
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor

from drbench.spec import TrainableBlocks
from drbench.training.backbones.base import Backbone, Hidden
from drbench.training.backbones.class_token import can_fold, class_token_block, standardise


class VitBackbone(Backbone):
    def __init__(self, model: VisionTransformer, trainable_blocks: TrainableBlocks, needs_tokens: bool) -> None:
        super().__init__(model, trainable_blocks, needs_tokens)
        self._split = self._first_trained(len(model.blocks))
        foldable = model.global_pool == "token" and model.attn_pool is None and can_fold(model.blocks[-1])
        self._class_token_only = foldable and not needs_tokens
        # Where only the last block trains, its tokens' statistics are constant: the cache holds them standardised.
        self._cached_standardised = foldable and trainable_blocks == 1
        if self.has_frozen_part:
            self._freeze([model.patch_embed, model.pos_drop, model.norm_pre, *model.blocks[: self._split]])
            for embedding in model.parameters(recurse=False):
                embedding.requires_grad_(False)

    @property
    def hidden_kind(self) -> str:
        if self._cached_standardised:
            return f"{super().hidden_kind}, standardised"
        return "class token" if self.trainable_blocks == 0 and self._class_token_only else super().hidden_kind

    def run_frozen(self, images: Tensor) -> Hidden:
        if not self.has_frozen_part:
            return (images,)
        tokens = self._run_blocks(self._embed(images), 0, self._split)
        if not self._cached_standardised:
            return (tokens,)
        # The statistics let a method that needs patch tokens share this cache.
        last = self.model.blocks[-1]
        variance, mean = torch.var_mean(tokens.float(), dim=-1, keepdim=True, correction=0)
        return standardise(last, tokens), mean, (variance + last.norm1.eps).sqrt()

    def forward(self, hidden: Hidden) -> tuple[Tensor, Tensor | None]:
        model = self.model
        if self._cached_standardised:
            standardised, mean, deviation = hidden
            if self._class_token_only:
                class_token = standardised[:, 0] * deviation[:, 0] + mean[:, 0]
                tokens = class_token_block(model.blocks[-1], class_token, standardised)[:, None]
            else:
                tokens = self._run_blocks(standardised * deviation + mean, self._split, len(model.blocks))
        else:
            tokens = hidden[0].float() if self.has_frozen_part else self._embed(hidden[0])
            tokens = self._run_blocks(tokens, self._split, len(model.blocks))
        tokens = model.norm(tokens)
        # A mean-pooled ViT has its final norm after the pooling, as `fc_norm`; in others that is the identity.
        patches = self._on_grid(model.fc_norm(tokens[:, model.num_prefix_tokens :])) if self.needs_tokens else None
        return model.forward_head(tokens, pre_logits=True), patches

    def _embed(self, images: Tensor) -> Tensor:
        model = self.model
        return model.norm_pre(model.patch_drop(model._pos_embed(model.patch_embed(images))))

    def _run_blocks(self, tokens: Tensor, start: int, stop: int) -> Tensor:
        blocks = self.model.blocks
        for index in range(start, stop):
            block = blocks[index]
            if self._class_token_only and index == len(blocks) - 1:
                return class_token_block(block, tokens[:, 0], standardise(block, tokens))[:, None]
            tokens = block(tokens)
        return tokens
