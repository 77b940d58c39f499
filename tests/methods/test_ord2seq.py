import math

import pytest
import torch

from drbench_methods import Task
from drbench_methods.ord2seq import CODE_TREES, FewQueryAttention, LabelTree, Ord2Seq, balanced_tree, ord2seq_loss
from support import assert_golden, f64, features_of, golden

GRADES = torch.arange(5)


def small(num_grades=5, **config):
    sizes = {"encoder_depth": 1, "decoder_depth": 2, "transformer_width": 16}
    return Ord2Seq(Task(6, num_grades, num_tokens=4, token_dim=6), Ord2Seq.Config(**sizes, **config)).eval()


def decode(logits, **config):
    """The real decoder's decisions for given logits [steps, B, K]."""
    method = small(logits.shape[2], **config)
    method.logits = lambda path, memory: logits[: path.shape[1]]
    return method.predict(features_of(torch.zeros(logits.shape[1], 6), torch.zeros(logits.shape[1], 4, 6)))


@golden("ord2seq", "loss")
def test_tokens_targets_and_loss_match_the_golden_values(case):
    partitions, expected = case["parameters"]["tree"], case["expected"]
    assert partitions == {**CODE_TREES, "paper": balanced_tree(5)}[case["name"].split("_")[0]]
    tree, logits = LabelTree(partitions), f64(case["inputs"]["logits"], grad=True)
    assert tree.input_tokens(GRADES).tolist() == expected["input_tokens"]
    assert tree.targets(GRADES).tolist() == expected["targets"]

    def loss(logits):
        return ord2seq_loss(
            logits, tree.targets(torch.tensor(case["inputs"]["labels"])), alpha=case["parameters"]["alpha"]
        )

    assert_golden(loss(logits), expected["loss"])
    assert torch.autograd.gradcheck(loss, logits)


@golden("ord2seq", "score")
def test_the_score_matches_the_authors_code(case):
    assert_golden(decode(f64(case["inputs"]["logits"]).expand(3, -1, -1)).score, case["expected"]["scores"], rtol=1e-6)


@pytest.mark.parametrize(("num_grades", "tree"), [(5, "pvt"), (5, "vgg"), *((n, "paper") for n in (2, 3, 5, 8, 20))])
def test_targets_are_nested_and_decode_to_their_grade(num_grades, tree):
    method, grades = small(num_grades, tree=tree), torch.arange(num_grades)
    targets = method.tree.targets(grades)
    assert (targets[1:] <= targets[:-1]).all() and torch.equal(targets[-1], torch.eye(num_grades).bool())
    assert torch.equal(decode(20.0 * targets - 10, tree=tree).grade, grades)
    assert (method.tree.input_tokens(grades)[:, 1:] < method.tree.start_token).all()


def test_the_decoder_is_causal():
    method = small()
    memory = method.encoder(torch.randn(1, 4, 6))
    base, third, second = (method.logits(torch.tensor([path]), memory) for path in ([14, 1, 4], [14, 1, 5], [14, 0, 4]))
    torch.testing.assert_close(third[:2], base[:2])
    torch.testing.assert_close(second[0], base[0])
    assert not torch.allclose(second[1], base[1])
    torch.testing.assert_close(method.logits(torch.tensor([[14, 1]]), memory), base[:2])


@pytest.mark.parametrize(
    ("alpha", "expected"), [(0.3, (8 * math.log(2) - 7 * math.log(0.85)) / 5), (1, 3 * math.log(2))]
)
def test_the_loss_of_zero_logits(alpha, expected):
    targets = LabelTree(balanced_tree(5)).targets(torch.tensor([0]))
    assert_golden(ord2seq_loss(torch.zeros(3, 1, 5).double(), targets, alpha=alpha), expected)


def test_children_are_compared_by_their_mean_and_a_branch_is_never_left():
    logits = torch.cat([torch.tensor([2.0, 2, 1, 1, 1]).expand(1, 200, 5), 10 * torch.randn(2, 200, 5)])
    assert set(decode(logits).grade.tolist()) == {0, 1}
    assert decode(torch.zeros(3, 1, 5)).grade == 0  # ties go left


def test_it_reads_the_tokens_and_not_their_mean():
    method, tokens = small(), torch.randn(1, 4, 6)
    scores = [
        method.predict(features_of(each[:, 0], each)).score for each in (tokens, tokens.mean(1, True).expand(1, 4, 6))
    ]
    assert not torch.allclose(*scores)


def test_the_head_has_the_papers_size():
    with torch.device("meta"):
        method = Ord2Seq(Task(768, 5, num_tokens=196, token_dim=768))
    assert round(sum(map(torch.numel, method.parameters())) / 1e6, 1) == 44.5


@pytest.mark.parametrize("dropout", [0.0, 1.0])
def test_the_folded_attention_is_torchs_own(dropout):
    ours, plain = (kind(16, 4, dropout, batch_first=True) for kind in (FewQueryAttention, torch.nn.MultiheadAttention))
    torch.nn.init.normal_(plain.in_proj_bias)
    ours.load_state_dict(plain.state_dict())
    queries, memory = torch.randn(2, 3, 16), torch.randn(2, 9, 16, requires_grad=True)
    outputs = [each(queries, memory, memory)[0] for each in (ours, plain)]
    torch.testing.assert_close(*outputs)
    gradients = [
        torch.autograd.grad(out.sin().sum(), [memory, *each.parameters()])
        for out, each in zip(outputs, (ours, plain), strict=True)
    ]
    torch.testing.assert_close(*gradients)


def test_each_output_can_start_at_the_share_of_images_for_which_it_is_on():
    task = Task(8, 5, 4, 8, grade_counts=(4, 2, 2, 1, 1), start_at_grades=True)
    method = Ord2Seq(task, Ord2Seq.Config(encoder_depth=0, decoder_depth=1, transformer_width=16))
    logits = method.logits(method.tree.input_tokens(torch.tensor([3])), torch.randn(1, 4, 16))
    expected = [[0.6, 0.6, 0.4, 0.4, 0.4], [0.4, 0.2, 0.2, 0.2, 0.2], [0.4, 0.2, 0.2, 0.1, 0.1]]
    assert_golden(logits[:, 0].sigmoid(), expected, atol=1e-6)
