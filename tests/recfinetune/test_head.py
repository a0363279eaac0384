"""The margin losses and the Partial FC head."""

import math
from typing import get_args

import pytest
import torch

from agespan.config.finetune import FinetuneSettings
from agespan.recfinetune.head import PartialFcHead
from agespan.recfinetune.margins import MARGINS

SCALE = 4
ANGLE = 0.3
"""The angle between `EMBEDDING` and the centre of class 0. The centre of class 1 is orthogonal to that centre."""
EMBEDDING = torch.tensor([[math.cos(ANGLE), math.sin(ANGLE)]])


def compute_class_0_losses(loss_name, centres, embeddings):
    """Return the loss of each of `embeddings`, labelled as class 0, against all `centres`."""
    head = PartialFcHead(centres, FinetuneSettings(loss=loss_name, scale=SCALE))
    labels = torch.zeros(len(embeddings), dtype=torch.long)
    return head(embeddings, labels, head.select_centres(torch.arange(len(centres))))


def compute_expected_loss(penalized_cosine):
    """Return the cross-entropy of `EMBEDDING` if its cosine to class 0 is replaced by `penalized_cosine`."""
    return math.log(1 + math.exp(SCALE * (math.sin(ANGLE) - penalized_cosine)))


def test_recipe_accepts_exactly_the_registered_losses():
    assert set(get_args(FinetuneSettings.model_fields["loss"].annotation)) == MARGINS.keys()


@pytest.mark.parametrize(
    ("loss_name", "penalized_cosine"), [("arcface", math.cos(ANGLE + 0.5)), ("cosface", math.cos(ANGLE) - 0.4)]
)
def test_margin_applies_only_to_the_labelled_class(loss_name, penalized_cosine):
    unnormalized_centres = torch.tensor([[2.0, 0], [0, 3.0]])
    loss = compute_class_0_losses(loss_name, unnormalized_centres, EMBEDDING * 7)
    assert loss.item() == pytest.approx(compute_expected_loss(penalized_cosine), abs=1e-5)


def test_adaface_margin_depends_on_the_embedding_norm():
    norms = torch.tensor([[10.0], [30.0]])
    qualities = (-0.333, 0.333)
    expected = [compute_expected_loss(math.cos(ANGLE - 0.4 * quality) - 0.4 * (1 + quality)) for quality in qualities]
    losses = compute_class_0_losses("adaface", torch.eye(2), EMBEDDING * norms)
    assert losses.tolist() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("loss_name", MARGINS)
class TestAnglesFromZeroToPi:
    @pytest.fixture
    def angles(self):
        return torch.linspace(0, math.pi, 50, requires_grad=True)

    @pytest.fixture
    def losses(self, loss_name, angles):
        centres = torch.tensor([[1.0, 0, 0], [0, 0, 1.0]])
        embeddings = torch.stack([angles.cos(), angles.sin(), torch.zeros_like(angles)], dim=1)
        return compute_class_0_losses(loss_name, centres, embeddings)

    def test_loss_increases_with_the_angle(self, losses):
        assert (losses.diff() > 0).all()

    def test_gradients_are_finite(self, losses, angles):
        [gradients] = torch.autograd.grad(losses.sum(), angles)
        assert gradients.isfinite().all()


class TestSampleOfManyClasses:
    CLASSES = torch.tensor([5, 70, 4000, 99_999])
    LABELS = torch.tensor([99_999, 70])

    @pytest.fixture
    def head(self):
        torch.manual_seed(0)
        return PartialFcHead(torch.randn(100_000, 8), FinetuneSettings())

    def test_loss_equals_that_of_a_head_with_only_the_sampled_classes(self, head):
        embeddings = torch.randn(2, 8)
        small_head = PartialFcHead(head.centres[self.CLASSES], FinetuneSettings())
        expected = small_head(embeddings, torch.tensor([3, 1]), small_head.select_centres(torch.arange(4)))
        assert head(embeddings, self.LABELS, head.select_centres(self.CLASSES)).equal(expected)

    def test_update_changes_only_sampled_centres(self, head):
        initial_centres = head.centres.clone()
        sample = head.select_centres(self.CLASSES)
        head(torch.randn(2, 8), self.LABELS, sample).sum().backward()
        head.update_centres(sample, step=1)
        changed_classes = (head.centres != initial_centres).any(1).nonzero().flatten()
        assert set(self.LABELS.tolist()) <= set(changed_classes.tolist()) <= set(self.CLASSES.tolist())


def test_centre_updates_match_sparse_adam():
    torch.manual_seed(0)
    head = PartialFcHead(torch.randn(9, 8), FinetuneSettings(learning_rate=0.01))
    reference_centres = torch.nn.Parameter(head.centres.clone())
    reference_optimizer = torch.optim.SparseAdam([reference_centres], lr=0.01)
    for step in range(1, 6):
        classes = torch.randperm(9)[:4].sort().values
        sample = head.select_centres(classes)
        head(torch.randn(2, 8), classes[:2], sample).sum().backward()
        reference_centres.grad = torch.sparse_coo_tensor(
            classes[None], sample.centres.grad, reference_centres.shape, check_invariants=False
        )
        head.update_centres(sample, step)
        reference_optimizer.step()
    torch.testing.assert_close(head.centres, reference_centres.data)
