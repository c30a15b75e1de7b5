"""Chats with a model from onnxruntime-genai's builder, on MLX. docs/llm.md says how to build SmolLM2."""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import onnxruntime_genai as og

import ort_mlx


def load(folder: Path) -> og.Model:
    og.register_execution_provider_library(ort_mlx.ep_name(), ort_mlx.library_path())
    config = og.Config(str(folder))
    config.clear_providers()
    config.append_provider(ort_mlx.ep_name())
    return og.Model(config)


def read_messages() -> Iterator[str]:
    while True:
        try:
            if message := input("> " if sys.stdin.isatty() else "").strip():
                yield message
        except EOFError:
            return


class Chat:
    def __init__(self, model: og.Model, context: int) -> None:
        self.tokenizer = og.Tokenizer(model)
        self.context = context
        parameters = og.GeneratorParams(model)
        parameters.set_search_options(max_length=context)
        self.generator = og.Generator(model, parameters)
        self.messages: list[dict[str, str]] = []

    def feed(self) -> int:
        """Runs the tokens of the conversation that the cache lacks, and returns their number."""
        text = self.tokenizer.apply_chat_template(json.dumps(self.messages), add_generation_prompt=True)
        tokens = self.tokenizer.encode(text)
        if len(tokens) >= self.context:
            sys.exit(f"The conversation has outgrown --context {self.context}.")
        same = 0
        if len(self.messages) > 1:
            # The last token picked was never run, and a reply may be tokenized in another way than it
            # was generated.
            cached = self.generator.get_sequence(0)[:-1]
            same = next(
                (at for at, (a, b) in enumerate(zip(cached, tokens, strict=False)) if a != b), len(cached)
            )
            self.generator.rewind_to(same)
        self.generator.append_tokens(tokens[same:])
        return len(tokens) - same

    def answer(self, message: str, most_tokens: int) -> None:
        self.messages.append({"role": "user", "content": message})
        start = time.perf_counter()
        fed = self.feed()
        fed_at = time.perf_counter()
        stream = self.tokenizer.create_stream()
        pieces: list[str] = []
        while len(pieces) < most_tokens:
            self.generator.generate_next_token()
            if self.generator.is_done():
                break
            pieces.append(stream.decode(self.generator.get_next_tokens()[0]))
            print(pieces[-1], end="", flush=True)
        self.messages.append({"role": "assistant", "content": "".join(pieces)})
        prefill = fed / (fed_at - start)
        decode = len(pieces) / (time.perf_counter() - fed_at)
        print(f"\n[{fed} tokens in at {prefill:.1f} tokens/s, {len(pieces)} out at {decode:.1f} tokens/s]")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="the builder's output")
    parser.add_argument("messages", nargs="*", help="what to say; by default, each line of the input")
    parser.add_argument("--context", type=int, default=2048, help="tokens that the cache holds")
    parser.add_argument("--max-tokens", type=int, default=256, help="the longest reply")
    args = parser.parse_args()
    if not (args.folder / "genai_config.json").is_file():
        parser.error(f"{args.folder} has no genai_config.json; docs/llm.md says how to build a model")

    chat = Chat(load(args.folder), args.context)
    for message in args.messages or read_messages():
        chat.answer(message, args.max_tokens)


if __name__ == "__main__":
    main()
