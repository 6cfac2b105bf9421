"""What a rolling window is worth: real vLLM and log-normal output lengths.

The peer is one blocking `LLM.generate()` for each chunk of --width requests, in file order, as in a script that saves
after each chunk. Both engines run --width requests at once. Rowmill also sends the requests with the highest
max_tokens first; here that is their true length, which a real job's max_tokens only bounds.
Every answer must have exactly its stated length, and the contenders' texts are compared.

    python benchmarks/skewed_lengths.py
"""

import harness
import vllm_bench


def main() -> None:
    parser = vllm_bench.arguments(__doc__, width=256 if harness.gpus() else 32)
    requests, tokens_in, median = (4096, 256, 128) if harness.gpus() else (256, 16, 16)
    parser.add_argument("--requests", type=harness.positive, default=requests, help="default: %(default)s")
    parser.add_argument("--input-length", type=harness.positive, default=tokens_in, help="default: %(default)s")
    parser.add_argument("--output-length", type=harness.positive, default=median, help="median; default: %(default)s")
    parser.add_argument("--output-skew", type=float, default=1.0, help="sigma; default: %(default)s")
    parser.add_argument("--max-output-length", type=harness.positive, help="default: 8 times the median")
    arguments = parser.parse_args()
    vllm_bench.compare_on_workload(
        arguments,
        f"`LLM.generate()` for each {arguments.width}",
        chunk=arguments.width,
        output_skew=arguments.output_skew,
        max_output_length=arguments.max_output_length or 8 * arguments.output_length,
    )


if __name__ == "__main__":
    main()
