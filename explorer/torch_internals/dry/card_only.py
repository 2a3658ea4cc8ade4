"""The aten operators with private names that stand for kernels of the card's, which the meta device would not call."""

import torch

lstm_cell = torch.ops.aten._thnn_fused_lstm_cell
gru_cell = torch.ops.aten._thnn_fused_gru_cell
gru_cell_backward = torch.ops.aten._thnn_fused_gru_cell_backward
sparse_product = torch.ops.aten._sparse_mm
to_dense = torch.ops.aten._to_dense
