"""The aten operators with private names that traced graphs contain."""

import torch

batch_norm = torch.ops.aten._native_batch_norm_legit
batch_norm_functional = torch.ops.aten._native_batch_norm_legit_functional
batch_norm_no_training = torch.ops.aten._native_batch_norm_legit_no_training
softmax = torch.ops.aten._softmax
to_copy = torch.ops.aten._to_copy
unsafe_view = torch.ops.aten._unsafe_view
log_softmax = torch.ops.aten._log_softmax
cudnn_attention = torch.ops.aten._scaled_dot_product_cudnn_attention
flash_attention = torch.ops.aten._scaled_dot_product_flash_attention
efficient_attention = torch.ops.aten._scaled_dot_product_efficient_attention
safe_softmax = torch.ops.aten._safe_softmax
cudnn_rnn = torch.ops.aten._cudnn_rnn
cudnn_rnn_backward = torch.ops.aten._cudnn_rnn_backward
update_scale = torch.ops.aten._amp_update_scale_
read_scalar = torch.ops.aten._local_scalar_dense
lstm_cell = torch.ops.aten._thnn_fused_lstm_cell
gru_cell = torch.ops.aten._thnn_fused_gru_cell
gru_cell_backward = torch.ops.aten._thnn_fused_gru_cell_backward
sparse_product = torch.ops.aten._sparse_mm
to_dense = torch.ops.aten._to_dense
