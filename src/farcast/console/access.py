"""The token, and the values that are derived from it."""

import hmac
import secrets
import time

_TICKET_SECONDS = 120


class Access:
    def __init__(self, token: str) -> None:
        self.token = token
        self.session = self._derived("session")
        self.csrf = self._derived("csrf")
        self.cookie = f"farcast-{self._derived('cookie')[:8]}"
        """The cookie's name. Cookies ignore ports, so each console on a host needs its own."""
        self._used: set[str] = set()

    def ticket(self) -> str:
        """A code that signs in once, within two minutes. It goes on a browser's command line, which others can read."""
        terms = f"{int(time.time()) + _TICKET_SECONDS}.{secrets.token_hex(8)}"
        return f"{terms}.{self._derived(f'ticket {terms}')}"

    def admits(self, given: str) -> bool:
        """Whether this is the token or a valid ticket. A ticket is used up by it."""
        terms, _, signature = given.rpartition(".")
        if not same(signature, self._derived(f"ticket {terms}")):
            return same(given, self.token)
        is_fresh = terms not in self._used and time.time() < int(terms.partition(".")[0])
        self._used.add(terms)
        return is_fresh

    def _derived(self, purpose: str) -> str:
        return hmac.new(self.token.encode(), purpose.encode(errors="replace"), "sha256").hexdigest()


def same(given: str, expected: str) -> bool:
    return hmac.compare_digest(given.encode(errors="replace"), expected.encode())
