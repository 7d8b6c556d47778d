"""Scores on a test set."""

import numpy as np
import torch
from sklearn.metrics import accuracy_score, f1_score, roc_auc_score
from torch import Tensor, nn

from . import processes
from .data import Split, normalize_images
from .settings import Settings
from .trainer import create_autocast


@torch.no_grad()
def predict_probabilities(model: nn.Module, settings: Settings, images: Tensor) -> Tensor:
    with create_autocast(settings, images.device):
        logits = model.eval()(normalize_images(images))
    return logits.cpu().double().softmax(1)


def compute_scores(model: nn.Module, settings: Settings, test: Split) -> dict[str, float | None]:
    """Accuracy, macro F1 and macro one-vs-rest ROC AUC. Each image is scored by one rank."""
    local_indices = torch.arange(len(test))[processes.get_rank() :: processes.get_world_size()]
    batch_sizes = [len(batch) for batch in local_indices.split(settings.batch_size)]
    batches = test.iterate_batches(local_indices, batch_sizes) if len(local_indices) else ()
    local_results = [
        (predict_probabilities(model, settings, images), labels.cpu()) for images, labels in batches
    ]
    pairs = [pair for part in processes.all_gather(local_results) for pair in part]
    scores, labels = (torch.cat(column).numpy() for column in zip(*pairs, strict=True))
    if not np.isfinite(scores).all():
        raise FloatingPointError("the model's outputs are NaN")
    classes, predictions = np.unique(labels), scores.argmax(1)
    # ROC AUC is undefined for a class with no positive or no negative test image.
    auc_values = [roc_auc_score(labels == c, scores[:, c]) for c in classes if len(classes) > 1]
    f1 = f1_score(labels, predictions, labels=classes, average="macro", zero_division=0)
    return {
        "test_accuracy": float(accuracy_score(labels, predictions)),
        "f1": float(f1),
        "roc_auc": float(np.mean(auc_values)) if auc_values else None,
        "test_images": len(labels),
    }


def format_scores(scores: dict) -> str:
    auc = "undefined" if scores["roc_auc"] is None else f"{scores['roc_auc']:.5f}"
    return f"test accuracy {scores['test_accuracy']:.2%}, F1 {scores['f1']:.4f}, ROC AUC {auc}"
