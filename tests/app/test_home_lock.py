import os

from batchctl.app.host.home_lock import file_system_of


def test_the_file_system_of_a_home_is_found_by_its_device(tmp_path):
    mounts = tmp_path / "mountinfo"
    mounts.write_text(
        "25 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw\n"
        "61 25 0:52 / /my\\040home rw shared:30 master:2 - nfs4 filer:/home rw,vers=4.2\n"
    )
    assert file_system_of(os.makedev(0, 52), mounts) == "nfs4"
    assert file_system_of(os.makedev(0, 53), mounts) is None
