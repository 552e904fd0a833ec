"""scripts/kernel_rules.py finds each fault in a sample listing, and none in a good one."""

import unittest

from kernel_rules import Rule, Source, findings
from sass import parse_listing, short_name

HOPPER = "attention/cuda/hopper_forward.cu"
CAST = "fp8/cuda/quantize.cu"
WGMMA = "HGMMA.64x128x16.F32.BF16 R24, gdesc[UR4], RZ, !UPT"
TMA = "@!UP0 UTMALDG.4D [UR8], [UR4]"


def listing(*instructions: str, target: str = "sm_90a", stack: int = 0, registers: int = 76) -> str:
    """One kernel, as cuobjdump prints it."""
    code = "".join(
        f"        /*{16 * i:04x}*/      {text} ;    /* 0x00000a00ff017b82 */\n"
        "                                 /* 0x000fe20000000800 */\n"
        for i, text in enumerate(instructions)
    )
    return f"""
Fatbin elf code:
================
arch = {target}

Resource usage:
 Common:
  GLOBAL:0
 Function kernel:
  REG:{registers} STACK:{stack} SHARED:9344 LOCAL:0 CONSTANT[0]:920 TEXTURE:0 SURFACE:0 SAMPLER:0

\tcode for {target}
\t\tFunction : kernel
{code}"""


def check(path: str, text: str, *rules: Rule, messages: str = "") -> str:
    return "\n".join(findings([Source(path, parse_listing(text), messages)], list(rules)))


class KernelRules(unittest.TestCase):
    def test_a_hopper_kernel_needs_wgmma_and_tma_for_9_0a_alone(self) -> None:
        trap = listing("BPT.TRAP 0x1", target="sm_80")
        self.assertEqual(check(HOPPER, trap + listing(WGMMA, TMA)), "")
        self.assertRegex(check(HOPPER, listing("HMMA.16816.F32 R4", TMA)), "sm_90a has no HGMMA$")
        self.assertRegex(check(HOPPER, listing(WGMMA, "UTMASTG.4D [UR8]")), "has no UTMALDG$")
        self.assertIn("no kernel matches", check(HOPPER, trap))

    def test_a_hopper_product_needs_the_fp8_wgmma(self) -> None:
        product = "fp8/cuda/hopper_product.cu"
        fp8 = "QGMMA.64x128x32.F32.E4M3.E4M3 R24, gdesc[UR16], R24, gsb0"
        self.assertEqual(check(product, listing(fp8, TMA)), "")
        self.assertRegex(check(product, listing(WGMMA, TMA)), "has no QGMMA$")

    def test_only_a_wide_load_of_global_memory_counts(self) -> None:
        rule = Rule(CAST, "*", "LDG.128")
        self.assertEqual(check(CAST, listing("@P0 LDG.E.NA.128.CONSTANT R4, [R2.64]"), rule), "")
        others = listing("LDG.E.64 R4, [R2.64+0x128]", "LDS.128 R4, [R2]", "LDGSTS.E.128 [R2]")
        self.assertRegex(check(CAST, others, rule), "has no LDG.128$")

    def test_a_bulk_reduction_is_not_an_atomic(self) -> None:
        rules = Rule(HOPPER, "*", "UBLKRED"), Rule(HOPPER, "*", "FP32 atomics", wanted=False)
        bulk = "UBLKRED.G.S.ADD.F32.RN [UR10], [UR9], UR8", "ATOMG.E.INC.STRONG.GPU PT, R2, [R2.64]"
        self.assertEqual(check(HOPPER, listing(WGMMA, TMA, *bulk), *rules), "")
        atomic = "REDG.E.ADD.F32x2.FTZ.RN.STRONG.GPU [R2.64], R4"
        found = check(HOPPER, listing(WGMMA, TMA, atomic, atomic), *rules)
        self.assertRegex(found, "has no UBLKRED\n.* has 2 FP32 atomics$")

    def test_a_rule_that_matches_nothing_fails(self) -> None:
        for rule in Rule("fp8/cuda/moved.cu", "*", "HMMA"), Rule(CAST, "renamed*", "HMMA"):
            self.assertIn("no kernel matches", check(CAST, listing("HMMA.16816.F32 R4"), rule))
        self.assertIn("no kernel was built", check(CAST, ""))

    def test_local_memory_fails_in_all_but_the_general_kernels(self) -> None:
        spill = listing("STL.64 [R1], R4", "@!P1 LDL.LU R4, [R1]")
        self.assertIn("0 bytes of stack and 2 LDL/STL", check(CAST, spill))
        self.assertIn("16 bytes of stack", check(CAST, listing("EXIT", stack=16)))
        self.assertEqual(check("attention/cuda/general.cu", spill), "")

    def test_a_kernel_that_shares_out_registers_must_start_with_enough(self) -> None:
        code = WGMMA, TMA, "USETMAXREG.TRY_ALLOC.CTAPOOL UP0, 0xe8"
        self.assertEqual(check(HOPPER, listing(*code, registers=168)), "")
        self.assertIn("starts with 160 registers", check(HOPPER, listing(*code, registers=160)))

    def test_messages_of_lost_speed_fail(self) -> None:
        good = listing(WGMMA, TMA)
        self.assertEqual(check(HOPPER, good, messages="ptxas info    : Used 168 registers\n"), "")
        for message in (
            "ptxas info    : (C7510) Potential Performance Loss: wgmma.mma_async instructions are "
            "serialized due to function boundary in the function 'kernel'",
            "ptxas info    : (C7508) Potential Performance Loss: 'setmaxnreg' ignored; unable to "
            "determine register count at entry.",
        ):
            self.assertEqual(check(HOPPER, good, messages=f"{message}\n"), f"{HOPPER}: {message}")

    def test_the_inner_loop_is_the_shortest_with_products_and_exponentials(self) -> None:
        wait = "SYNCS.PHASECHK.TRANS64.TRYWAIT P0, [R2], R3", "@!P0 BRA 0x20"
        tiles = WGMMA, *wait, "MUFU.EX2 R4, R4", "@P1 BRA P2, 0x10"
        (kernel,) = parse_listing(listing(TMA, *tiles, "@P3 BRA 0x0", "BRA 0x80", "EXIT"))
        self.assertEqual(kernel.inner_loop.total(), len(tiles))
        self.assertEqual(kernel.inner_loop["BRA"], 2)
        (straight,) = parse_listing(listing(WGMMA, "MUFU.EX2 R4, R4", "EXIT"))
        self.assertEqual(straight.inner_loop.total(), 0)

    def test_names_lose_their_namespaces(self) -> None:
        name = "amaxis::cuda::(anonymous namespace)::norm_kernel<amaxis::cuda::Packet<float>, 8>"
        self.assertEqual(short_name(name), "norm_kernel<Packet<float>, 8>")
