"""Times the start-up of exports, and the server under concurrent clients, with a DistilBERT classifier."""

import argparse
import asyncio
import json
import re
import subprocess
import time
from pathlib import Path
from statistics import median, quantiles

import psutil

import clozekit
from benchmarks.speed.prediction import MODELS, read_row_sets
from benchmarks.support.markdown_table import print_header, print_row
from benchmarks.support.processes import build_clozekit_command, time_process
from benchmarks.support.public_data import parse_arguments
from benchmarks.support.timing import measure_throughput

CLIENT_COUNT = 64


async def send_requests(port, texts):
    """Send one request per text from `CLIENT_COUNT` closed-loop clients. Return the successful requests' latencies."""
    pending_texts, latencies = iter(texts), []

    async def run_client():
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for text in pending_texts:
            body, start_time = json.dumps({"inputs": text}).encode(), time.perf_counter()
            headers = "POST /predict HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
            writer.write(f"{headers}Content-Length: {len(body)}\r\n\r\n".encode() + body)
            response_headers = await reader.readuntil(b"\r\n\r\n")
            await reader.readexactly(int(re.search(rb"content-length: (\d+)", response_headers)[1]))
            if response_headers.startswith(b"HTTP/1.1 200"):
                latencies.append(time.perf_counter() - start_time)
        writer.close()

    await asyncio.gather(*(run_client() for _ in range(CLIENT_COUNT)))
    return latencies


def measure_server(model, texts, batch_throughput):
    request_texts = texts * 2
    with subprocess.Popen(build_clozekit_command("serve", model, port=0), stderr=subprocess.PIPE, text=True) as server:
        try:
            port = int(re.search(r":(\d+) ", server.stderr.readline())[1])
            print_header("server round", "requests/s", "of batch throughput", "failed", "median, ms", "p99, ms", "MB")
            for round_number in range(1, 4):
                start_time = time.perf_counter()
                latencies = asyncio.run(send_requests(port, request_texts))
                throughput = len(latencies) / (time.perf_counter() - start_time)
                print_row(
                    round_number,
                    f"{throughput:.1f}",
                    f"{throughput / batch_throughput:.0%}",
                    len(request_texts) - len(latencies),
                    f"{1000 * median(latencies):.0f}",
                    f"{1000 * quantiles(latencies, n=100)[-1]:.0f}",
                    f"{psutil.Process(server.pid).memory_info().rss / 1e6:.0f}",
                )
        finally:
            server.terminate()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/serving"), help="Directory that caches the exports.")
    arguments = parse_arguments(parser)
    for precision in ("int8", "fp32"):
        clozekit.export(MODELS["classify"], out=arguments.out / precision, int8=precision == "int8", quiet=True)
        command = build_clozekit_command("predict", arguments.out / precision, input="A fine film.")
        seconds = median(time_process(command).seconds for _ in range(5))
        print(f"{precision}, from process start to the first prediction: {seconds:.2f} s")
    for rows in read_row_sets(arguments.data, "classify").values():
        texts = [row["text"] for row in rows]
        seconds_per_row = measure_throughput(clozekit.load(arguments.out / "int8").predict, texts)["wall"]
        measure_server(arguments.out / "int8", texts, 1 / seconds_per_row)


if __name__ == "__main__":
    main()
