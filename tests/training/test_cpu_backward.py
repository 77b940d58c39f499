import pytest
import torch

from drbench.core.backbones import BACKBONES
from drbench.core.spec import Recipe
from drbench.training.assembly import build_backbone
from drbench.training.backbones import draw_updates
from drbench.training.device import Compute
from drbench.training.speedups import quicken_backward, recompute_activations

BFLOAT16 = Compute(torch.device("cpu"), torch.bfloat16)


@pytest.mark.parametrize("lora", [0, 2])
@pytest.mark.parametrize("checkpointed", [False, True])
def test_the_outputs_are_the_same_and_the_gradients_as_close_to_float32s(lora, checkpointed):
    images, direction = torch.randn(4, 3, 32, 32), torch.randn(4, 48)

    def step(quick, half):
        backbone = build_backbone(BACKBONES["tiny"], Recipe(image_size=32, lora=lora), None).train()
        draw_updates(backbone, 0)
        if quick:
            quicken_backward(backbone, BFLOAT16)
        if checkpointed:
            recompute_activations(backbone)
        with BFLOAT16.autocast(half):
            pooled, _ = backbone((images,))
        gradients = torch.autograd.grad(
            pooled, [each for each in backbone.parameters() if each.requires_grad], direction
        )
        return pooled, torch.cat([each.flatten() for each in gradients])

    (_, exact), (usual_output, usual), (output, ours) = step(False, False), step(False, True), step(True, True)
    assert torch.equal(output, usual_output) and not torch.equal(ours, usual)
    assert (ours - exact).norm() < 1.2 * (usual - exact).norm() < 0.05 * exact.norm()
