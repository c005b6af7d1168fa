"""Trains YOLOv3-tiny on four blood-cell photos through the fused loss until it detects them.

At every step the pure-PyTorch reference gets the same heads, and its loss and gradient are printed beside the
kernel's. BCCD is at https://github.com/Shenggan/BCCD_Dataset (MIT licence).

    python examples/overfit_bccd.py path/to/bccd
"""

import argparse
from pathlib import Path

import torch

import yolo_cuda as yc


def box_iou(first: torch.Tensor, second: torch.Tensor) -> torch.Tensor:
    """`[n, m]`, for xyxy boxes."""
    sides = torch.minimum(first[:, None, 2:], second[:, 2:]) - torch.maximum(first[:, None, :2], second[:, :2])
    overlap = sides.clamp(min=0).prod(dim=2)
    areas = [(boxes[:, 2:] - boxes[:, :2]).prod(dim=1) for boxes in (first, second)]
    return overlap / (areas[0][:, None] + areas[1] - overlap)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with Annotations, ImageSets and JPEGImages")
    parser.add_argument("--photos", type=int, default=4)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--size", type=int, nargs=2, default=(320, 416), metavar=("H", "W"))
    parser.add_argument("--out", type=Path, default=Path("runs/overfit"))
    args, device = parser.parse_args(), torch.device("cuda" if torch.cuda.is_available() else "cpu")

    dataset, size = yc.Dataset(args.data), tuple(args.size)
    images, targets = next(dataset.batches("train", args.photos, size, augment=False, shuffle=False, device=device))

    torch.manual_seed(0)
    model = yc.YOLOv3(len(dataset.names), variant="tiny", names=dataset.names, input_size=size)
    # The convolutions run in channels_last. Weights in any other layout would be copied at every layer of every step.
    model.to(device, memory_format=torch.channels_last)
    fused, reference = yc.YoloLoss(model.spec), yc.reference.YoloLoss(model.spec)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, args.steps, pct_start=0.1, cycle_momentum=False)
    has_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported()

    print("step  fused loss   reference  largest gradient difference")
    for step in range(1, args.steps + 1):
        with torch.autocast(device.type, torch.bfloat16, enabled=has_bfloat16):
            heads = model(images)
        heads = [head.float() for head in heads]  # only so that the comparison is not lost in bfloat16's rounding
        loss, expected = fused(heads, targets).total, reference(heads, targets).total
        gradients, wanted = torch.autograd.grad(loss, heads), torch.autograd.grad(expected, heads)
        torch.testing.assert_close([loss, *gradients], [expected, *wanted], rtol=1e-4, atol=1e-5)
        if step == 1 or step % 10 == 0:
            gap = max((ours - theirs).abs().max().item() for ours, theirs in zip(gradients, wanted, strict=True))
            print(f"{step:4}  {loss.item():10.5f}  {expected.item():10.5f}  {gap:.1e}")

        optimizer.zero_grad()
        torch.autograd.backward(heads, gradients)
        optimizer.step()
        schedule.step()

    split = dataset.read_for_training("train")
    for index, result in enumerate(yc.Detector(model, size, conf_thres=0.5)(split.photos[: args.photos])):
        boxes, labels = (torch.tensor(split.boxes_of(index)[field].tolist()) for field in ("xyxy", "label"))
        found = ((box_iou(boxes, result.boxes) >= 0.5) & (labels[:, None] == result.labels)).any(dim=1)
        result.save(picture := args.out / result.source.name)
        print(f"{picture}: found {found.sum()} of {len(boxes)} cells, with {len(result)} detections")


if __name__ == "__main__":
    main()
