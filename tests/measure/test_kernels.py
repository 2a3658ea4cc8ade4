import pytest
import torch

import explorer
from explorer.measure.kernels import short_name, split, total_seconds
from explorer.results.values import TimedKernel

MARK = "at::cuda::(anonymous namespace)::spin_kernel(long)"
STREAM = [
    ("flush", 0, 50),
    (MARK, 100, 1),
    ("a", 200, 10),
    ("b", 300, 20),
    (MARK, 400, 1),
    ("flush", 500, 50),
    (MARK, 600, 1),
    (MARK, 700, 1),
    ("flush", 800, 50),
]


def test_the_stream_is_cut_at_markers_whatever_its_order():
    spans = split(reversed(STREAM), [0, None, 1, None])
    assert spans == [(0, (TimedKernel("a", 0, 10e-9), TimedKernel("b", 100e-9, 20e-9))), (1, ())]
    assert total_seconds(spans[0][1]) == pytest.approx(30e-9)


def test_a_lost_marker_or_an_empty_profile_gives_no_figures():
    assert split(STREAM[2:], [0, None, 1, None]) is None
    assert split([], []) is None


@pytest.mark.parametrize(
    ("name", "short"),
    [
        ("nvf::nvfuser_inner_persistent_f0_c1_r0_g1(nvf::Tensor<float, 2, 2>)", "nvfuser_inner_persistent_f0_c1_r0_g1"),
        ("triton_poi_fused_add_0", "triton_poi_fused_add_0"),
        ("Memcpy DtoD (Device -> Device)", "Memcpy DtoD"),
        ("void at::native::vectorized_elementwise_kernel<8, at::native::CUDAFunctor_add<float> >(int)", "add"),
        (
            "void at::native::vectorized_elementwise_kernel<4, at::native::AUnaryFunctor<float, float, float, "
            "at::native::binary_internal::MulFunctor<float> >, std::array<char*, 2ul> >(int)",
            "mul",
        ),
        (
            "void at::native::elementwise_kernel<128, 2, at::native::gpu_kernel_impl_nocast<at::native::"
            "direct_copy_kernel_cuda(at::TensorIteratorBase&)::{lambda()#3}>(at::TensorIteratorBase&)>(int)",
            "direct_copy",
        ),
        (
            "void at::native::vectorized_elementwise_kernel<8, at::native::(anonymous namespace)::"
            "silu_kernel(at::TensorIteratorBase&)::{lambda()#1}::operator()() const>(int)",
            "silu",
        ),
        ("void at::native::vectorized_elementwise_kernel<8, at::native::GeluCUDAKernelImpl(int)>(int)", "gelu"),
        ("void at::native::reduce_kernel<512, 1, at::native::ReduceOp<float, at::native::MeanOps<float> > >()", "mean"),
        ("void (anonymous namespace)::softmax_warp_forward<float, 10, false>(float*, int)", "softmax_warp_forward"),
    ],
)
def test_short_names(name, short):
    assert short_name(name) == short


def test_schedulers_come_from_names():
    assert TimedKernel("nvfuser_inner_outer_persistent_f3_c1_r0_g1", 0, 0).scheduler == "inner_outer_persistent"
    assert TimedKernel("add", 0, 0).scheduler is None


@pytest.mark.gpu
@pytest.mark.parametrize("cuda_graph", [False, True])
def test_kernels_on_a_gpu(cuda_graph):
    x = torch.randn(4096, 4096, device="cuda", requires_grad=True)
    plan = explorer.capture(lambda x: x.sin().cos().tanh(), x, backward=True).partition()
    timings = plan.benchmark(in_process=True, cuda_graph=cuda_graph)
    assert timings.fused.agreement.verdict == "match"
    assert [kernel.name for kernel in timings.eager.timeline[:3]] == ["sin", "cos", "tanh"]
    assert [kernel.scheduler for kernel in timings.fused.timeline if kernel.scheduler] == ["pointwise"] * 2
    forward, backward = timings.fused.partitions
    assert (len(forward.kernels), forward.eager_kernel_count, len(backward.kernels)) == (1, 3, 1)
    assert "__global__" in forward.cuda_source
    assert timings.floor_seconds and forward.bandwidth_share
