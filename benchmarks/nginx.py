"""nginx on loopback, as the origin for benchmarks. It needs the echo module for latency."""

import collections
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path
from typing import Self

import trustme

_CONFIG = """
load_module /usr/lib/nginx/modules/ngx_http_echo_module.so;
{user}
daemon off;
worker_processes 1;
worker_rlimit_nofile 16384;
pid {home}/nginx.pid;
events {{ worker_connections 8192; }}
http {{
    log_format brief '$request_uri $body_bytes_sent';
    access_log {home}/access.log brief;
    client_body_temp_path {home}; proxy_temp_path {home}; fastcgi_temp_path {home};
    uwsgi_temp_path {home}; scgi_temp_path {home};
    sendfile on;
    keepalive_requests 1000000;
    server {{
        listen 127.0.0.1:{port} backlog=4096;
        listen 127.0.0.1:{tls_port} ssl backlog=4096;
        ssl_protocols TLSv1.2 TLSv1.3;
        ssl_certificate {home}/server.pem;
        ssl_certificate_key {home}/server.pem;
        location /files/ {{ alias {root}/; }}
        location ~ ^/delay/([0-9.]+)/(.*)$ {{ echo_sleep $1; echo_exec /files/$2; }}
        location ~ ^/rate/([0-9]+)/(.*)$ {{ limit_rate $1; alias {root}/$2; }}
    }}
}}
"""


def _free_ports(count: int) -> list[int]:
    probes = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [probe.getsockname()[1] for probe in probes]
    for probe in probes:
        probe.close()
    return ports


class Nginx:
    """Serves the folder `root`, keeping its own files in `home`. `ca` signs its certificate."""

    def __init__(self, root: Path, home: Path) -> None:
        self._home = home
        home.mkdir(parents=True, exist_ok=True)
        self._port, self._tls_port = _free_ports(2)
        authority, self.ca = trustme.CA(), home / "ca.pem"
        authority.cert_pem.write_to_path(self.ca)
        pair = authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem
        pair.write_to_path(home / "server.pem")
        user = "user root;" if os.geteuid() == 0 else ""
        ports = {"port": self._port, "tls_port": self._tls_port}
        (home / "nginx.conf").write_text(_CONFIG.format(user=user, home=home, root=root, **ports))

    def __enter__(self) -> Self:
        program = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
        if program is None:
            raise SystemExit("The benchmarks need nginx-light and libnginx-mod-http-echo.")
        log = self._home / "error.log"
        self._process = subprocess.Popen([program, "-e", log, "-c", self._home / "nginx.conf"])
        for _ in range(500):
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self._port)) == 0:
                    return self
            time.sleep(0.01)
        self.__exit__()
        raise SystemExit(f"nginx did not start:\n{log.read_text()}")

    def __exit__(self, *exc_info: object) -> None:
        self._process.terminate()
        self._process.wait()

    def base(self, *, latency: float = 0, rate: int = 0, tls: bool = False) -> str:
        """The URL of `root`: after `latency` seconds, or at `rate` bytes a second a connection."""
        origin = f"https://127.0.0.1:{self._tls_port}" if tls else f"http://127.0.0.1:{self._port}"
        return origin + (f"/delay/{latency}" if latency else f"/rate/{rate}" if rate else "/files")

    def take_requests(self) -> collections.Counter[str]:
        """Requests by path since the last call."""
        return collections.Counter(path for path, _ in self._take_log())

    def take_bytes(self) -> int:
        """Bytes of bodies sent since the last call of this or of `take_requests`."""
        return sum(int(size) for _, size in self._take_log())

    def take_sizes(self) -> collections.Counter[int]:
        """Replies by the size of their body, likewise."""
        return collections.Counter(int(size) for _, size in self._take_log())

    def _take_log(self) -> list[list[str]]:
        log = self._home / "access.log"
        lines = log.read_text().splitlines()
        os.truncate(log, 0)
        return [line.split() for line in lines]
