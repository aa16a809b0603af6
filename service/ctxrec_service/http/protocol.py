"""uvicorn's HTTP/1.1 protocol, with a header size limit, a read timeout and fewer writes."""

import asyncio
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEADER_BYTES = 128 * 2**10
READ_TIMEOUT_SECONDS = 60


class _UpgradeIgnoringParser(httptools.HttpRequestParser):
    """httptools skips the body of a request with `Upgrade`, so it is parsed again without it."""

    def __init__(self, protocol: LimitedProtocol) -> None:
        super().__init__(protocol)
        self.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn does
        self._protocol = protocol

    def has_ignored_upgrade(self) -> bool:
        return self.should_upgrade() and self.get_method() != b"CONNECT"

    def feed_data(self, data: Any) -> None:
        protocol, parser = self._protocol, self
        while True:
            try:
                return httptools.HttpRequestParser.feed_data(parser, data)
            except httptools.HttpParserUpgrade as upgrade:
                if not parser.has_ignored_upgrade():
                    raise httptools.HttpParserError("CONNECT is not supported") from None
                version = parser.get_http_version().encode()
                lines = [b"%s %s HTTP/%s" % (parser.get_method(), protocol.url, version)]
                lines += [b"%s: %s" % pair for pair in protocol.headers if pair[0] != b"upgrade"]
                data = b"\r\n".join([*lines, b"", data[upgrade.args[0] :]])
                parser = protocol.parser = _UpgradeIgnoringParser(protocol)


class _CoalescingTransport:
    """Sends a successful response's headers and body in one system call, where uvicorn uses two."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._headers = b""
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if headers := self._headers:
            self._headers = b""
            self._transport.writelines((headers, data))
        elif data[:10] == b"HTTP/1.1 2" and b"\r\ncontent-length: " in data:
            self._headers = data
        else:
            self._transport.write(data)

    def flush(self) -> None:
        """Sends buffered headers that no body has followed, as in the response to a HEAD."""
        if self._headers and not self.is_closing():
            self.write(b"")

    def close(self) -> None:
        self.flush()
        self._transport.close()


class LimitedProtocol(HttpToolsProtocol):
    """Closes a connection whose headers exceed MAX_HEADER_BYTES, or whose request is incomplete
    and receives no data for one to two times READ_TIMEOUT_SECONDS. An idle one is closed at most
    READ_TIMEOUT_SECONDS after `timeout_keep_alive`.
    """

    parser: _UpgradeIgnoringParser
    transport: _CoalescingTransport  # type: ignore[assignment]
    _is_reading_body = False
    _header_bytes = 0
    _has_received_data = False
    _response_completed_at = 0.0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.parser, self.transport = _UpgradeIgnoringParser(self), _CoalescingTransport(transport)
        # One periodic timer per connection costs less than one timer per request.
        self._timeout_handle = self.loop.call_later(READ_TIMEOUT_SECONDS, self._check_read_timeout)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timeout_handle.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        self._has_received_data = True
        if not self._is_reading_body:
            self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > MAX_HEADER_BYTES:
            self.send_400_response(f"The headers exceed the limit of {MAX_HEADER_BYTES} bytes")

    def on_headers_complete(self) -> None:
        self._is_reading_body, self._header_bytes = True, 0
        if not self.parser.has_ignored_upgrade():
            super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._is_reading_body = False
        if not self.parser.has_ignored_upgrade():
            super().on_message_complete()

    def on_response_complete(self) -> None:
        self.transport.flush()
        self._response_completed_at = self.loop.time()
        if self.pipeline or self.flow.read_paused:
            super().on_response_complete()
        else:  # without uvicorn's keep-alive timer
            self.server_state.total_requests += 1

    def _check_read_timeout(self) -> None:
        is_request_incomplete = self._is_reading_body or self._header_bytes or self.cycle is None
        if is_request_incomplete:
            has_timed_out = not (self._has_received_data or self.flow.read_paused)
        else:
            idle_seconds = self.loop.time() - self._response_completed_at
            has_timed_out = self.cycle.response_complete and idle_seconds > self.timeout_keep_alive
        if has_timed_out:
            self.transport.close()
        else:
            self._has_received_data = self.flow.read_paused
            self._timeout_handle = self.loop.call_later(
                READ_TIMEOUT_SECONDS, self._check_read_timeout
            )
