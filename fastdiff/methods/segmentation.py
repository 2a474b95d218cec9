"""A plain segmenter: one call gives each label's logit."""

from torch import Tensor, nn

from fastdiff.diffusion.heat import with_background
from fastdiff.methods.base import Objective, TrainingBatch
from fastdiff.methods.single_call import SingleCallMethod


def compute_mask_loss(logits: Tensor, mask: Tensor, loss_weight: Tensor) -> Tensor:
    """Cross-entropy, plus a soft Dice loss that keeps small structures from being ignored."""
    log_probabilities = logits.log_softmax(1) * loss_weight
    probabilities, mask = log_probabilities[:, 1:].exp() * loss_weight, mask * loss_weight
    smoothing = 0.02 * mask[0, 0].numel()  # lets an empty crop score 1
    overlap, total = (probabilities * mask).sum((2, 3)), (probabilities + mask).sum((2, 3))
    dice = (2 * overlap + smoothing) / (total + smoothing)
    return -(with_background(mask) * log_probabilities).sum(1).mean() + (1 - dice.mean()) / 2


class _SegmentationObjective(Objective):
    def forward(self, batch: TrainingBatch) -> Tensor:
        logits = self.net(batch.condition, self.levels[batch.level_index])
        return compute_mask_loss(logits, batch.target, batch.loss_weight)


class Segmentation(SingleCallMethod):
    @property
    def channel_counts(self) -> tuple[int, int]:
        return self.layout.context_channels, self.layout.state_channels + 1

    def create_objective(self, net: nn.Module) -> Objective:
        return _SegmentationObjective(net, self.levels)

    def to_estimate(self, condition: Tensor, sample: Tensor) -> Tensor:
        return sample.softmax(1)
