import pytest
from hypothesis import given
from hypothesis import strategies as st

from zerotune.hooks.time_shares import time_shares


def event(category, name, start, end):
    return {"ph": "X", "cat": category, "name": name, "ts": start, "dur": end - start}


def test_on_a_gpu_communication_counts_only_while_nothing_computes():
    events = [
        event("user_annotation", "waiting for data", 0, 4),
        event("user_annotation", "forward", 4, 30),
        event("user_annotation", "optimizer", 50, 60),  # The host runs ahead of the GPU.
        event("gpu_user_annotation", "optimizer", 90, 100),
        event("cpu_op", "aten::mm", 5, 30),
        event("kernel", "ncclDevKernel_AllGather_RING_LL(ncclDevKernelArgsStorage<4096ul>)", 10, 40),
        event("kernel", "nvjet_tst_256x128_64x4_1x2_h_bz_coopA_TNT", 25, 50),
        event("kernel", "sm80_xmma_gemm_bf16bf16_bf16f32_f32_tn_n_tilesize128x128x32", 50, 60),
        event(
            "kernel", "void pytorch_flash::flash_fwd_kernel<Flash_fwd_kernel_traits<128, cutlass::bfloat16_t>>", 60, 72
        ),
        event("kernel", "triton_poi_fused_mul_silu_0", 72, 90),
        event("kernel", "void at::native::multi_tensor_apply_kernel<FusedAdamMathFunctor>", 92, 100),
        {"ph": "M", "name": "process_name"},
    ]
    percent = {"matmul": 35, "attention": 12, "communication": 15, "waiting for data": 4, "optimizer": 10}
    percent |= {"other operators": 18, "GPU idle": 6}
    assert time_shares(events, on_gpu=True) == pytest.approx({kind: share / 100 for kind, share in percent.items()})


NAMES = [("cpu_op", "aten::mm"), ("kernel", "gemm"), ("kernel", "nccl"), ("user_annotation", "gloo:recv")]
EVENTS = st.builds(
    lambda name, start, length: event(*name, start, start + length),
    st.sampled_from([*NAMES, ("user_annotation", "optimizer")]),
    st.integers(-20, 120),
    st.integers(0, 50),
)


@given(st.lists(EVENTS), st.booleans())
def test_shares_add_up_to_one_however_events_overlap(events, on_gpu):
    shares = time_shares([event("user_annotation", "forward", 0, 100), *events], on_gpu)
    assert min(shares.values()) >= 0 and sum(shares.values()) == pytest.approx(1)
