"""The CUDA back end, run by the emulator, trains as the CPU does."""

from harness import CommandTest, recipe

ON_GPU = ("--device", "cuda")
# A higher rate makes the steps themselves amplify every difference in rounding.
SHORT = ("--steps", 6, "--lr", 0.003)


class Emulated(CommandTest):
    def test_losses_match_the_cpu_within_rounding(self) -> None:
        for name, capability, mixer in (
            ("bf16", 90, "kda"),
            ("current", 89, "attention"),
            ("delayed", 90, "gated_delta"),
            ("delayed", 80, "kda"),
            ("rowwise", 90, "attention"),
            ("block", 90, "attention"),
        ):
            flags = ("--recipe", recipe(name), "--blocks", mixer, *SHORT)
            self.train(*flags, "--log", "cpu")
            output = self.train(
                *flags,
                *ON_GPU,
                "--log",
                "gpu",
                program="amaxis-emulated",
                AMAXIS_EMULATOR_CC=str(capability),
            )
            self.assertNotIn("device: CPU", output)
            # Half the last place of a BF16 activation.
            pairs = zip(self.losses("cpu").values(), self.losses("gpu").values(), strict=True)
            for cpu, gpu in pairs:
                self.assertAlmostEqual(gpu / cpu, 1, delta=2**-9, msg=f"{name} as {capability}")

    def test_a_graph_gives_the_same_log_and_checkpoint_across_a_resume(self) -> None:
        def run(name: str, *flags: object) -> None:
            files = ("--log", name, "--checkpoint", f"{name}.ckpt")
            model = ("--blocks", "kda,attention", "--batch", 2, "--accumulate", 2)
            shared = (*SHORT, *ON_GPU, *model, "--health-every", 3)
            self.train(*shared, *files, *flags, program="amaxis-emulated")

        run("plain")
        run("graph", "--graph", "--stop-after", 3)
        run("graph", "--graph", "--resume", "graph.ckpt")
        files = self.files()
        self.assertEqual(self.losses("graph"), self.losses("plain"))
        self.assertEqual(files["graph"].count(b"amax"), files["plain"].count(b"amax"))
        self.assertEqual(files["graph.ckpt"], files["plain.ckpt"])

    def test_a_run_resumes_identically_in_another_warp_order_and_on_the_cpu(self) -> None:
        def on_gpu(order: str, *flags: object) -> None:
            self.train(
                *SHORT, *ON_GPU, *flags, program="amaxis-emulated", AMAXIS_EMULATOR_ORDER=order
            )

        on_gpu("forward", "--log", "whole")
        on_gpu("reverse", "--log", "log", "--stop-after", 3, "--checkpoint", "ckpt")
        on_gpu("shuffled", "--log", "log", "--resume", "ckpt")
        self.assertEqual(self.losses("log"), self.losses("whole"))

        self.train(*SHORT, "--log", "log", "--resume", "ckpt")
        self.assertAlmostEqual(self.losses("log")[4] / self.losses("whole")[4], 1, delta=2**-9)
