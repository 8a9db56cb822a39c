#!/usr/bin/env python3
"""Images on the V4.1 miniature: files against Pillow's pixels, each route, and refusals.

The miniature's scores change with single pixels, so equal scores stand for equal pictures.
"""

import argparse
import base64
import functools
import io
import json
import os
import random
import struct
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw, ImageOps

from harness.image_host import host_image
from harness.report import CheckError, require, run_checks
from harness.server import ROOT, Json, Server, add_server_arguments, serve

QUESTION = "What is in the picture?"
PLAIN = {"temperature": 0, "thinking": {"type": "disabled"}}
ORIENTATION = 0x0112

# Runs a check on a server with these flags.
Run = Callable[[Callable[[Server], str], list[str]], str]


def picture(colour: tuple[int, int, int] = (220, 40, 40)) -> Image.Image:
    noise = random.Random(1).randbytes(131 * 107 * 3)
    image = Image.frombytes("RGB", (131, 107), bytes(225 + byte % 30 for byte in noise))
    ImageDraw.Draw(image).ellipse((10, 6, 52, 48), colour)
    return image


def saved(image: Image.Image, kind: str = "PNG", **options: Any) -> bytes:
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(file: bytes) -> str:
    return "data:image/png;base64," + base64.b64encode(file).decode()


def chat_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def post(server: Server, path: str, **body: Any) -> Json:
    reply: Json = json.loads(server.request(path, PLAIN | body))
    return reply


def ask(server: Server, *urls: str, **fields: Any) -> Json:
    content = [*map(chat_part, urls), {"type": "text", "text": QUESTION}]
    messages = [{"role": "user", "content": content}]
    return post(server, "/v1/chat/completions", messages=messages, **fields)


def answer(reply: Json) -> str:
    return str(reply["choices"][0]["message"]["content"])


def scores(server: Server, url: str) -> Any:
    return ask(server, url, max_tokens=2, top_logprobs=5)["choices"][0]["logprobs"]


def files() -> Iterator[tuple[str, bytes]]:
    rgb, other = picture(), picture((40, 70, 220))
    rgba = rgb.copy()
    rgba.putalpha(Image.linear_gradient("L").resize(rgb.size))
    yield "PNG with alpha", saved(rgba)
    for mode in ("1", "L", "LA"):
        yield f"PNG {mode}", saved(rgba.convert(mode))
    yield "PNG with a small palette", saved(rgb.quantize(13), bits=4, transparency=2)
    yield "animated PNG", saved(rgb, save_all=True, append_images=[other])
    for mode in ("RGB", "L", "CMYK"):
        yield f"JPEG {mode}", saved(rgb.convert(mode), "JPEG")
    yield "progressive JPEG", saved(rgb, "JPEG", progressive=True, subsampling=0)
    yield "lossy WebP", saved(rgb, "WEBP")
    yield "lossless WebP with alpha", saved(rgba, "WEBP", lossless=True)
    yield "animated WebP", saved(rgb, "WEBP", save_all=True, append_images=[other])
    for interlace in (False, True):
        yield f"GIF, interlace {interlace}", saved(rgb, "GIF", interlace=interlace, transparency=3)
    yield "animated GIF", saved(rgb, "GIF", save_all=True, append_images=[other], comment="Two")
    for kind, turn in [("PNG", 6), ("WEBP", 8), *(("JPEG", turn) for turn in range(2, 9))]:
        exif = Image.Exif()
        exif[ORIENTATION] = turn
        yield f"{kind} with orientation {turn}", saved(rgb, kind, exif=exif)


def reads_what_pillow_reads(server: Server) -> str:
    for name, file in (cases := list(files())):
        plain = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB")
        plain.info.clear()
        wanted = scores(server, data_url(saved(plain)))
        require(scores(server, data_url(file)) == wanted, f"{name} has other pixels")
    file = saved(picture())
    wanted = scores(server, data_url(file))
    loose = base64.encodebytes(file).decode().translate(str.maketrans("+/", "-_", "="))
    require(scores(server, "DATA:;base64," + loose) == wanted, "loose base64 is read otherwise")
    nudged = picture()
    nudged.putpixel((30, 30), (200, 40, 40))
    require(scores(server, data_url(saved(nudged))) != wanted, "the scores miss a changed pixel")
    return f"{len(cases)} files"


def sees_on_every_route(server: Server) -> str:
    url = data_url(saved(picture()))
    wanted = ask(server, url)
    require("red" in answer(wanted), f"the answer is {answer(wanted)!r}")
    text = {"type": "text", "text": QUESTION}
    source = {"type": "base64", "media_type": "image/png", "data": url.partition(",")[2]}
    block, item = {"type": "image", "source": source}, {"type": "input_image", "image_url": url}
    turn = {"role": "user", "content": [block, text]}
    message = post(server, "/v1/messages", messages=[turn], max_tokens=40)
    require(message["content"][0]["text"] == answer(wanted), f"Messages gives {message}")
    turn = {"role": "user", "content": [item, text]}
    response = post(server, "/v1/responses", input=[turn])
    require(response["output"][0]["content"][0]["text"] == answer(wanted), f"it gives {response}")

    def count(path: str, **body: Any) -> int:
        reply = post(server, path, **body)
        return int(reply.get("count") or reply["input_tokens"])

    responses = functools.partial(count, "/v1/responses/input_tokens")
    recalled = responses(previous_response_id=response["id"], input="Why?")
    require(recalled == responses(input=[turn, *response["output"], "Why?"]), "the store lost it")

    def in_results(chat: Json, messages: Json, output: Json) -> set[int]:
        result = {"type": "tool_result", "tool_use_id": "a", "content": [messages]}
        return {
            count("/tokenize", messages=[{"role": "tool", "content": [chat]}]),
            count("/v1/messages/count_tokens", messages=[{"role": "user", "content": [result]}]),
            responses(input=[{"type": "function_call_output", "call_id": "a", "output": [output]}]),
        }

    nothing = {"type": "text", "text": ""}
    (empty,) = in_results(nothing, nothing, nothing)
    found = in_results(chat_part(url), block, item)
    # 131 x 107 pixels are 3 rows of 4 cells.
    require(found == {empty + 17}, f"a tool's result has {found} tokens, and {empty} if empty")
    return repr(answer(wanted))


def keeps_images_apart(server: Server) -> str:
    colours = {"red": (220, 40, 40), "green": (40, 170, 60), "blue": (40, 70, 220)}
    urls = [data_url(saved(picture(colour))) for colour in colours.values()]
    with ThreadPoolExecutor(6) as pool:
        answers = [answer(reply) for reply in pool.map(functools.partial(ask, server), urls * 2)]
    for name, found in zip([*colours] * 2, answers, strict=True):
        require(name in found, f"together, the {name} one is {found!r}")

    def cached(*images: str) -> int:
        usage = ask(server, *images, max_tokens=1, repetition_penalty=1.1)["usage"]
        return int(usage["prompt_tokens_details"]["cached_tokens"])

    first = [urls[0]] * 9
    recoded = data_url(saved(picture(), "WEBP", lossless=True))
    hits = [cached(*first), cached(recoded, *first[1:]), cached(urls[1], *first[1:])]
    require(hits == [0, 128, 0], f"new, equal and different images reuse {hits} tokens")
    return f"they reuse {hits} tokens"


def png_of_size(width: int, height: int) -> bytes:
    file = saved(picture())
    header = b"IHDR" + struct.pack(">II", width, height) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


def require_refusal(server: Server, cause: str, *urls: str) -> None:
    try:
        found = answer(ask(server, *urls))
    except CheckError as error:
        found = str(error)
    require(found.startswith("HTTP 400") and cause in found, f"expected {cause!r}: {found}")


def refuses_by_name(server: Server) -> str:
    good = data_url(saved(picture()))
    cases = [
        ("fetches no URL", [server.url + "/health"]),
        ("reads no file", [Path(__file__).as_uri()]),
        (";base64,", ["data:image/png,abc"]),
        ("not base64", ["data:image/png;base64,a?c*"]),
        ("not a PNG, JPEG, WebP or GIF", ["data:image/png;base64,"]),
        ("not a PNG, JPEG, WebP or GIF", [data_url(saved(picture(), "BMP"))]),
        ("9000 x 9000 pixels", [data_url(png_of_size(9000, 9000))]),
        ("40000 x 1 pixels", [data_url(png_of_size(40000, 1))]),
        ("the limit is 20971520", [data_url(bytes(21 << 20))]),
        ("may have 100 images", [data_url(saved(Image.new("L", (1, 1))))] * 101),
    ]
    for kind in ("PNG", "JPEG", "WebP", "GIF"):
        file = saved(picture(), kind)
        for size in (14, len(file) // 2):
            cases.append((f"the {kind} image is broken", [good, data_url(file[:size])]))
    for cause, urls in cases:
        require_refusal(server, cause, *urls)
    return f"{len(cases)} requests"


def reads_only_its_folder(run: Run) -> str:
    file = saved(picture())
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        inside, outside = root / "media/a b.png", root / "media-2/secret.png"
        for path in (inside, outside):
            path.parent.mkdir()
            path.write_bytes(file)
        folder = inside.parent
        (folder / "within").symlink_to(inside)
        (folder / "out").symlink_to(outside)
        (folder / "up").symlink_to(root)
        (folder / "large").write_bytes(bytes(21 << 20))
        os.mkfifo(folder / "pipe")

        def check(server: Server) -> str:
            wanted = answer(ask(server, data_url(file)))
            for path in (inside, folder / "within"):
                require(answer(ask(server, path.as_uri())) == wanted, f"{path} gives other pixels")
            names = ["out", "up/media-2/secret.png", "pipe", "", "absent", "a%20b.png%00"]
            names += ["../media-2/secret.png", "%2e%2e/media-2/secret.png"]
            for url in [outside.as_uri(), *(f"{folder.as_uri()}/{name}" for name in names)]:
                require_refusal(server, "no such file", url)
            require_refusal(server, "more than 20971520 bytes", (folder / "large").as_uri())
            require_refusal(server, "fetches no URL", server.url + "/health")
            return f"2 read, {len(names) + 3} refused"

        return run(check, ["--allowed-local-media-path", f"{folder}/"])


def fetches_only_from_its_hosts(run: Run) -> str:
    file = saved(picture())
    with host_image(file) as allowed, host_image(file) as other:

        def check(server: Server) -> str:
            wanted = answer(ask(server, data_url(file)))
            for path in ("/image", "/to?/image"):
                require(answer(ask(server, allowed.url + path)) == wanted, f"{path} differs")
            cases = [
                ("is outside", f"{other.url}/image"),
                ("is outside", f"http://{allowed.address}@{other.address}/image"),
                ("redirects to one outside", f"{allowed.url}/to?{other.url}/image"),
                ("redirects to one outside", f"{allowed.url}/to?{Path(__file__).as_uri()}"),
                ("more than 5 times", f"{allowed.url}/loop"),
                ("HTTP 404", f"{allowed.url}/missing"),
                ("more than 20971520 bytes", f"{allowed.url}/endless"),
                ("not a PNG", f"{allowed.url}/empty"),
                ("only http and https", f"ftp://{allowed.address}/image"),
                ("reads no file", Path(__file__).as_uri()),
            ]
            with ThreadPoolExecutor() as pool:
                slow = pool.submit(require_refusal, server, "Timeout", f"{allowed.url}/slow")
                for cause, url in cases:
                    require_refusal(server, cause, url)
                slow.result()
            require(not other.paths, f"the other host was asked for {other.paths}")
            return f"2 fetched, {len(cases) + 1} refused"

        return run(check, ["--allowed-media-domains", allowed.address])


def fits_any_shape(server: Server, most: int) -> str:
    def count(content: list[Json]) -> int:
        messages = [{"role": "user", "content": content}]
        reply = post(server, "/v1/chat/completions", messages=messages, max_tokens=1)
        return int(reply["usage"]["prompt_tokens"])

    spans = [
        count([chat_part(data_url(saved(Image.new("L", size))))]) - count([])
        for size in ((1, 1), (1, 5000), (5000, 1), (900, 700))
    ]
    require(min(spans) >= 4 and max(spans) == most, f"spans of {spans} tokens")
    return f"spans of {spans} tokens"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add_server_arguments(parser, devices=["cpu"])
    parser.add_argument("--minis", type=Path, default=ROOT / "../shared/minis")
    args = parser.parse_args()

    def run(check: Callable[[Server], str], flags: list[str]) -> str:
        flags = ["--device", args.devices[0], *flags, *args.flags]
        with serve(args.binary, args.minis / "v41-flash", flags) as server:
            return check(server)

    checks: list[tuple[str, Callable[[Server], str], list[str]]] = [
        ("files", reads_what_pillow_reads, []),
        ("routes", sees_on_every_route, []),
        ("batches and the cache", keeps_images_apart, ["--chunked-prefill-size", "7"]),
        ("refusals", refuses_by_name, []),
        ("shapes", functools.partial(fits_any_shape, most=26), []),
        ("fewer tokens", functools.partial(fits_any_shape, most=4), ["--image-max-tokens", "4"]),
        ("more tokens", functools.partial(fits_any_shape, most=60), ["--image-max-tokens", "60"]),
    ]
    return run_checks(
        [
            *((name, functools.partial(run, check, flags)) for name, check, flags in checks),
            ("a folder", functools.partial(reads_only_its_folder, run)),
            ("hosts", functools.partial(fetches_only_from_its_hosts, run)),
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
