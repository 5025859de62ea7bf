"""Holds a share of the data, and answers each set of weights with its derivatives."""

import argparse
import json
import socket

import model


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--connect", required=True, metavar="HOST:PORT")
    host, _, port = parser.parse_args().connect.rpartition(":")
    with socket.create_connection((host.strip("[]"), int(port))) as line, line.makefile() as incoming:
        rows = model.make_rows(**json.loads(incoming.readline()))
        for message in incoming:
            line.sendall(json.dumps(model.derivatives(json.loads(message), rows)).encode() + b"\n")


if __name__ == "__main__":
    main()
