from functools import partial

import pytest
import torch

from drbench_methods import Features, Task
from drbench_methods.aordr import AorDr, Denoiser, Diffusion, Fusion, decode_bits, encode_bits
from support import assert_golden, f64, features_of, golden


def flatten(nested, prefix=""):
    if isinstance(nested, list) and not isinstance(nested[0], dict):
        return {prefix[:-1]: f64(nested)}
    items = nested.items() if isinstance(nested, dict) else enumerate(nested)
    return {name: tensor for key, value in items for name, tensor in flatten(value, f"{prefix}{key}.").items()}


def small(seed=0):
    return AorDr(Task(6, 5, seed=seed), AorDr.Config(sampling_steps=5, denoiser_width=16))


@golden("aordr", "encode")
def test_encoding(case):
    bits = encode_bits(torch.tensor(case["inputs"]["labels"]))
    assert bits.tolist() == case["expected"]["bits"] and decode_bits(bits).grade.tolist() == case["inputs"]["labels"]


@golden("aordr", "decode")
def test_decoding(case):
    assert decode_bits(f64(case["inputs"]["samples"])).grade.tolist() == case["expected"]["grades"]


def test_values_are_clipped_and_those_that_are_not_finite_are_counted_as_zero():
    prediction = decode_bits(f64([[1.7, -0.8, 0.6, 0.4], [float("inf"), float("nan"), 0.5, 1]]))
    assert prediction.grade.tolist() == [2, 1] and prediction.score.tolist() == [2, 1.5]
    assert prediction.counts["non_finite_samples"] == 2


@golden("aordr", "schedule")
def test_the_schedule(case):
    diffusion, names = Diffusion(), {"coef_x0": "clean_weight", "coef_xt": "noisy_weight"}
    for name, expected in case["expected"].items():
        assert_golden(getattr(diffusion, names.get(name, name))[case["inputs"]["t"]], expected)


@golden("aordr", "respace")
def test_the_sampling_schedule(case):
    diffusion = Diffusion(case["parameters"]["num_sampling_steps"])
    for name, expected in case["expected"].items():
        assert_golden(getattr(diffusion, name.replace("timestep", "times"))[case["inputs"]["position"]], expected)


@golden("aordr", "loss")
def test_the_loss_and_which_output_each_term_trains(case):
    inputs, expected, diffusion = case["inputs"], case["expected"], Diffusion()
    clean, time = f64(inputs["x0"]), torch.tensor(inputs["t"])
    outputs = f64(inputs["predicted_x0"], grad=True), f64(inputs["predicted_v"], grad=True)
    noisy = diffusion.add_noise(clean, time, f64(inputs["noise"]))
    error, bound = diffusion.losses(clean, noisy, time, *outputs)
    for actual, name in ((noisy, "x_t"), (error, "mse"), (bound, "vb"), ((error + bound).mean(), "loss")):
        assert_golden(actual, expected[name])
    reached = [
        [g is not None for g in torch.autograd.grad(term.sum(), outputs, allow_unused=True)] for term in (error, bound)
    ]
    assert reached == [[True, False], [False, True]]
    assert torch.autograd.gradcheck(lambda v: diffusion.losses(clean, noisy, time, outputs[0], v)[1], outputs[1])


@golden("aordr", "denoiser")
def test_the_denoiser_and_the_sampler(case):
    inputs, denoiser = case["inputs"], Denoiser(3, width=4, blocks=2, time_features=8).double()
    denoiser.load_state_dict(flatten(inputs["weights"]))
    denoise = partial(denoiser, condition=f64(inputs["condition"]))
    assert_golden(denoise(f64(inputs["x_t"]), torch.tensor(inputs["t"])), case["expected"]["output"])
    sample = Diffusion(4).sample(denoise, f64(inputs["start"]), f64(inputs["step_noise"]), clip_variance=False)
    assert_golden(sample, case["expected"]["sample"])


@golden("aordr", "fusion")
def test_fusion_uses_each_images_own_bit(case):
    inputs, fusion = case["inputs"], Fusion(4, 4).double()
    tables = {name: {"weight": inputs[name]} for name in ("bit_embedding", "step_embedding")}
    fusion.load_state_dict(flatten({"linear": inputs["linear"], **tables}))
    condition, bits = f64(inputs["previous_condition"]), torch.tensor(inputs["previous_bit"])
    fused = fusion(condition, bits, case["parameters"]["step"])
    assert_golden(fused, case["expected"]["condition"])
    assert (fusion(condition, bits ^ torch.tensor([0, 1, 0]), 2) != fused).any(dim=1).tolist() == [False, True, False]


def test_a_new_denoiser_outputs_zero_so_the_backbone_waits_a_few_steps():
    method, pooled, grades = small(), torch.randn(4, 6, requires_grad=True), torch.tensor([0, 1, 4, 4])
    assert not method.denoiser(torch.randn(4), torch.arange(4), pooled).any()
    assert method.loss(features_of(pooled), grades)["mse"] == 2.25
    optimiser, reached = torch.optim.Adam(method.parameters()), []
    for _ in range(3):
        sum(method.loss(features_of(pooled), grades).values()).backward()
        optimiser.step()
        reached.append(bool(pooled.grad.any()))
    assert (reached[0], reached[-1]) == (False, True)


@pytest.mark.parametrize("steps", [2, 10, 100])
@pytest.mark.parametrize("v", [0, 1e6])
def test_sampling_ends_at_a_constant_estimate_even_if_the_variance_would_explode(steps, v):
    def sample(**options):
        noise = torch.randn(steps + 1, 3).double()
        return Diffusion(steps).sample(lambda *_: f64([[0.7, v]] * 3), noise[0], noise[1:], **options)

    assert_golden(sample(), 0.7)
    assert sample(clip_variance=False).isfinite().all() == (v == 0)


def test_noise_follows_the_seed_and_the_key_and_not_the_batch():
    method, pooled, keys = small(), torch.randn(4, 6), torch.tensor([7, 8, 9, 10])
    with torch.no_grad():
        for parameter in method.denoiser.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
        method.denoiser.output.bias[0] = 0.5
    scores = method.predict(Features(pooled, keys)).score
    torch.testing.assert_close(method.predict(Features(pooled[2:3], keys[2:3])).score, scores[2:3], atol=1e-5, rtol=0)
    assert not torch.allclose(method.predict(Features(pooled, keys + 9)).score, scores)
    reseeded = small(seed=1)
    reseeded.load_state_dict(method.state_dict())
    assert not torch.allclose(reseeded.predict(Features(pooled, keys)).score, scores)


def test_the_variational_terms_weight_scales_it_alone_and_at_0_leaves_the_variance_untrained():
    def terms(weight):
        torch.manual_seed(0)
        method = AorDr(Task(6, 5), AorDr.Config(denoiser_width=16, vb_weight=weight))
        found = method.loss(features_of(torch.randn(5, 6)), torch.arange(5))
        sum(found.values()).backward()
        return found["mse"].item(), found["vb"].item(), (method.denoiser.output.bias.grad != 0).tolist()

    error, bound, trained = terms(1)
    assert bound > 0 and trained == [True, True]
    assert terms(0.5) == (error, bound / 2, trained) and terms(0) == (error, 0, [True, False])
    with pytest.raises(ValueError, match="vb_weight must be at least 0"):
        AorDr.Config(vb_weight=-1)


def test_with_the_variance_isolated_the_same_variational_term_trains_its_own_weights_alone():
    def bound(isolated):
        torch.manual_seed(0)
        method = AorDr(Task(6, 5), AorDr.Config(denoiser_width=16, isolate_variance=isolated))
        for parameter in method.parameters():
            parameter.data += 0.1 * torch.randn_like(parameter)
        pooled = torch.randn(5, 6, requires_grad=True)
        term = method.loss(features_of(pooled), torch.arange(5))["vb"]
        term.backward()
        assert method.denoiser.output.weight.grad.any(dim=1).tolist() == [False, True]
        tensors = {**dict(method.named_parameters()), "pooled": pooled}
        return term.item(), {name for name, each in tensors.items() if each.grad is not None and each.grad.any()}

    (value, trained), (authors_value, authors_trained) = bound(True), bound(False)
    assert value == authors_value and trained == {"denoiser.output.weight", "denoiser.output.bias"}
    assert {"pooled", "denoiser.cond.weight"} < authors_trained


def test_it_can_start_at_the_mean_bit():
    task = Task(6, 5, grade_counts=(4, 2, 2, 1, 1), start_at_grades=True)
    method = AorDr(task, AorDr.Config(sampling_steps=5, denoiser_width=16))
    assert_golden(method.predict(features_of(torch.randn(3, 6))).score, 1.3, atol=1e-6)


@pytest.mark.parametrize(("time", "best"), [(1, 20.5), (10, 57.9), (100, 15.4), (500, 0)])
def test_at_early_times_a_wrong_estimate_pulls_the_variance_far_beyond_its_bounds(time, best):
    """Why the variational term makes training unsteady, unless the variance is isolated."""
    v = torch.arange(-10, 1000).double() / 10
    clean, times = torch.ones_like(v), torch.full(v.shape, time)
    _, bound = Diffusion().losses(clean, clean, times, clean - 0.5, v)
    assert v[bound.argmin()].item() == pytest.approx(best)
