"""Trains YOLOv3-tiny on four blood-cell photos through the fused loss until it detects them.

At every step the pure-PyTorch reference gets the same heads, and its loss and gradient are printed beside the
kernel's. BCCD is at https://github.com/Shenggan/BCCD_Dataset (MIT licence).

    python examples/overfit_bccd.py path/to/bccd
"""

import argparse
from pathlib import Path

import numpy as np
import torch

import yolo_cuda as yc
from yolo_cuda.data.dataset import Dataset
from yolo_cuda.media.images import letterbox, read_photo
from yolo_cuda.reference.boxes import iou
from yolo_cuda.utils.device import choose_device, choose_precision


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with Annotations, ImageSets and JPEGImages")
    parser.add_argument("--photos", type=int, default=4)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--size", type=int, nargs=2, default=(320, 416), metavar=("H", "W"))
    parser.add_argument("--out", type=Path, default=Path("runs/overfit"))
    args, device = parser.parse_args(), choose_device()

    dataset = Dataset(args.data)
    split = dataset.read("train")
    paths, labelled = split.photos[: args.photos], [split.boxes_of(index) for index in range(args.photos)]
    pictures, places = zip(*(letterbox(read_photo(path), args.size) for path in paths), strict=True)
    images = torch.from_numpy(np.stack(pictures)).to(device).permute(0, 3, 1, 2) / 255
    rows = [np.c_[place.to_input(boxes["xyxy"]), boxes["label"]] for place, boxes in zip(places, labelled, strict=True)]
    targets = yc.targets_from_boxes(rows, image_size=args.size).to(device)

    torch.manual_seed(0)
    model = yc.YOLOv3(len(dataset.names), variant="tiny", names=dataset.names, input_size=args.size)
    model.to(device, memory_format=torch.channels_last)
    fused, reference = yc.YoloLoss(model.spec), yc.reference.YoloLoss(model.spec)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, args.steps, pct_start=0.1, cycle_momentum=False)
    has_bfloat16 = choose_precision(device, training=True) == torch.bfloat16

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

    for result, boxes in zip(yc.Detector(model, conf_thres=0.5)(paths), labelled, strict=True):
        overlaps = iou(torch.tensor(boxes["xyxy"].tolist())[:, None], result.boxes) >= 0.5
        found = (overlaps & (torch.tensor(boxes["label"].tolist())[:, None] == result.labels)).any(dim=1)
        result.save(picture := args.out / result.source.name)
        print(f"{picture}: found {found.sum()} of {len(boxes)} cells, with {len(result)} detections")


if __name__ == "__main__":
    main()
