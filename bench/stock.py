"""Our networks on stock PyTorch layers, as YOLO repositories run them."""

import copy

from yolo_cuda.models.blocks import ConvBlock


class StockBlock(ConvBlock):
    def forward(self, x, residual=None):
        x = self.conv(x)
        x = self.activation(x if self.norm is None else self.norm(x))
        return x if residual is None else x + residual


def with_stock_layers(model):
    model = copy.deepcopy(model)
    model.forward = model._run_layers  # `forward` would turn NCHW images into channels_last
    for block in model.blocks:
        if isinstance(block, ConvBlock):
            block.__class__ = StockBlock
    return model
