"""What Rowmill costs where it has nothing to gain: real vLLM, fixed lengths and no shared prefix.

The peer is one `LLM.generate()` over all requests, which keeps the engine full, with no HTTP, checkpoint or check.
Every answer must have exactly its stated length, and the contenders' texts are compared.

    python benchmarks/fixed_lengths.py
"""

import harness
import vllm_bench


def main() -> None:
    parser = vllm_bench.arguments(__doc__, width=256 if harness.gpus() else 32)
    requests, tokens_in, tokens_out = (2048, 2048, 128) if harness.gpus() else (128, 128, 32)
    parser.add_argument("--requests", type=harness.positive, default=requests, help="default: %(default)s")
    parser.add_argument("--input-length", type=harness.positive, default=tokens_in, help="default: %(default)s")
    parser.add_argument("--output-length", type=harness.positive, default=tokens_out, help="default: %(default)s")
    arguments = parser.parse_args()
    vllm_bench.compare_on_workload(arguments, "one `LLM.generate()`", chunk=arguments.requests)


if __name__ == "__main__":
    main()
