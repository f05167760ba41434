import pytest
import torch
from torch import nn

from autoaccum import Accumulator, Trainer
from tests.integrations.support import tight_limit
from tests.support import NO_PROBE, assert_matches, unsplit, weights

models = pytest.importorskip("torchvision.models")


def segmentation_loss(model, batch):
    return nn.functional.cross_entropy(model(batch[0])["out"], batch[1], ignore_index=255)


def test_segmentation_with_ignored_pixels_and_frozen_batchnorm_is_exact():
    layers = nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8), nn.ReLU()
    backbone = models._utils.IntermediateLayerGetter(nn.Sequential(*layers), {"2": "out"})
    model = models.segmentation.FCN(backbone, models.segmentation.fcn.FCNHead(8, 4)).double().eval()
    labels = torch.randint(4, (8, 32, 32))
    labels[torch.rand(8, 32, 32) < torch.linspace(1, 0, 8)[:, None, None]] = 255
    batch = torch.randn(8, 3, 32, 32).double(), labels
    expected = unsplit(model, segmentation_loss, batch)
    limit = tight_limit(model, batch, segmentation_loss)
    accumulator = Accumulator(model, segmentation_loss, grad_accum=NO_PROBE, memory_limit=limit)
    report = accumulator.backward(batch)
    assert report.retries > 0
    assert_matches(report, model, expected)


def detector():
    detection = models.detection
    backbone = nn.Sequential(nn.Conv2d(3, 16, 3, 1, 1), nn.ReLU(), nn.Conv2d(16, 8, 8, 8))
    backbone.out_channels = 8
    return detection.FasterRCNN(
        backbone,
        min_size=64,
        max_size=64,
        rpn_anchor_generator=detection.rpn.AnchorGenerator([[16, 32]], [[1.0]]),
        rpn_post_nms_top_n_train=16,
        box_head=detection.faster_rcnn.TwoMLPHead(8 * 7 * 7, 16),
        box_predictor=detection.faster_rcnn.FastRCNNPredictor(16, 3),
    )


def scene(height, boxes):
    corners = torch.rand(boxes, 2) * 20
    target = {
        "boxes": torch.cat([corners, corners + 20], 1),
        "labels": torch.randint(1, 3, [boxes]),
    }
    return torch.rand(3, height, 64), target


def detection_loss(model, batch):
    return sum(model(*batch).values())


def test_a_detector_trains_through_a_real_oom():
    model = detector()
    batch = tuple(zip(scene(48, 2), scene(64, 0), scene(56, 3), strict=True))
    before = weights(model)
    history = Trainer(
        model,
        [batch] * 6,
        optimizers=torch.optim.SGD(model.parameters(), 0.05),
        compute_loss=detection_loss,
        grad_accum=NO_PROBE,
        memory_limit=tight_limit(model, batch, detection_loss, share=0.8),
        device="cpu",
        progress=False,
    ).fit()
    assert history.steps[0].retries > 0
    assert [step.samples for step in history.steps] == [3] * 6
    assert history.steps[-1].loss < history.steps[0].loss
    assert weights(model).isfinite().all()
    assert not torch.equal(weights(model), before)
