"""Sets up the model in `models/fragile.py`, and breaks it."""

from tests.models import Journal, add_model, puppet

REFUSED, BREAKS, HANGS = -1.0, -6.0, -7.0


class Fragile:
    """A model named "fragile", on Tritons of the test's own."""

    def __init__(self, site, replicas=1, more="", **options):
        add_model(site.repository, "fragile", ("fragile.py", puppet(8, more)[1]))
        self.folder = site.repository / "fragile"
        self.journal = Journal(self.folder / "journal")
        self.tritons = [site.own_triton(**options) for _ in range(replicas)]
        site.triton_url = ",".join(triton.url for triton in self.tritons)

    def flag(self, name, replica=0):
        """The file that makes a replica "broken" or "slow"."""
        return self.folder / f"{name}-{self.tritons[replica].pid}"

    def calls_to(self, replica):
        return sum(call["triton"] == self.tritons[replica].pid for call in self.journal.calls())
