"""Makes httpx2 receive large blocks. Most of its cost is per block, so small ones limit a fast download."""

import ssl

import httpcore2

from ttmodel.transfer.checksums import BLOCK_SIZE

MAX_RECORD_SIZE = 1 << 14

httpcore2.HTTP11Connection.READ_NUM_BYTES = BLOCK_SIZE  # The default is 64 KiB.


class DrainingSocket(ssl.SSLSocket):
    """`recv` returns all the TLS records that have arrived. The standard socket returns one, of at most 16 KiB."""

    def recv(self, buflen: int = 1024, flags: int = 0) -> bytes:
        records = [super().recv(buflen, flags)]
        remaining_size = buflen - len(records[0])
        timeout = self.gettimeout()
        self.settimeout(0)
        try:
            while records[-1] and remaining_size:
                records.append(self.read(min(remaining_size, MAX_RECORD_SIZE)))
                remaining_size -= len(records[-1])
        except OSError:
            pass  # Either no more has arrived, or the connection has failed and the next call reports that.
        self.settimeout(timeout)
        return b"".join(records)
