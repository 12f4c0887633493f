import pytest

from tests.support.releases import RELEASES


@pytest.fixture(params=RELEASES)
def release(request):
    return RELEASES[request.param]


@pytest.fixture
def top(release, tmp_path, shunter_home):
    """The release's files, with its runs and its cache in this test's SHUNTER_HOME."""
    top = release.unpack(tmp_path / "stored")
    shunter_home.rmdir()
    shunter_home.symlink_to(top / "home")
    return top
