"""Keys of Darknet's cfg files that do not shape the network."""

_LAYER_TRAINING = """
    learning_rate stopbackward onlyforward dont_update burnin_update train_only_bn assisted_excitation grad_centr
"""

# These steer only Darknet's own training, so any value is accepted.
_TRAINING = {
    "yolo": """
        jitter resize random ignore_thresh truth_thresh iou_thresh iou_thresh_kind iou_loss iou_normalizer
        cls_normalizer obj_normalizer delta_normalizer uc_normalizer max max_delta label_smooth_eps focal_loss
        objectness_smooth counters_per_class show_details
    """,
    "dropout": "dropblock dropblock_size_rel dropblock_size_abs",
}

# These change inference and are not implemented, so only the value that turns them off is accepted.
_SWITCHED_OFF = {
    "convolutional": {
        "dilation": "1",
        **dict.fromkeys(("antialiasing", "binary", "xnor", "bin_output", "flipped", "cbn", "coordconv"), "0"),
        **dict.fromkeys(("dontload", "dontloadscales", "sway", "rotate", "stretch", "stretch_sway"), "0"),
    },
    "maxpool": {"maxpool_depth": "0", "antialiasing": "0"},
    "shortcut": {"weights_type": "none", "weights_normalization": "none", "alpha": "1", "beta": "1"},
    "upsample": {"scale": "1"},
    "scale_channels": {"scale_wh": "0"},
}


def is_harmless(section: str, key: str, value: str) -> bool:
    """Whether a key that the reader did not use leaves inference as it is."""
    if key in _LAYER_TRAINING.split() or key in _TRAINING.get(section, "").split():
        return True
    return _SWITCHED_OFF.get(section, {}).get(key) == value.removesuffix(".0")
