from tests.harness.needs import need_root


def keep(rank, *names, **options):
    rank(**options).run(lambda me: [len(me.client.acquire(n, 1, keep="forever")) for n in names])


def names(rank):
    return rank().run(lambda me: [(info.name, info.uid) for info in me.client.list()])


def test_rm_removes_what_it_can_and_fails_for_the_rest(daemon, rank, command):
    keep(rank, "a", "ab", "/job/a")
    done = command("rm", "a", "absent", "", "/job/a")
    assert (done.status, done.out) == (1, "removed /default/a\nremoved /job/a\n")
    assert '"/default/absent" does not exist' in done.err
    assert "a name must be printable text" in done.err
    assert command("rm", "ab").status == 0
    daemon.wait_until_empty()


def test_flags_may_stand_between_names_and_two_dashes_end_them(rank, command):
    keep(rank, "a1", "b1", "-c")
    assert command("rm", "a", "--prefix", "b").out == "removed /default/a1\nremoved /default/b1\n"
    assert command("rm", "--", "-c").out == "removed /default/-c\n"


def test_the_longest_full_name_can_be_given_back(daemon, command):
    client = daemon.client(namespace="n" * 255)
    client.acquire("x" * 1024, 1, init=lambda t: t.fill_(2), keep="forever")
    (info,) = client.list()
    assert client.attach(info.name, timeout=0).item() == 2
    assert "1 to 1,281 bytes" in command("rm", f"{info.name}x").err
    assert command("rm", info.name).out == f"removed {info.name}\n"


def test_rm_prefix_removes_only_what_starts_so(rank, command):
    keep(rank, "/job/a", "/job/b", "/jobs")
    assert command("rm", "--prefix", "").status == 1  # as from an unset shell variable
    assert command("rm", "--prefix", "/job/").out == "removed /job/a\nremoved /job/b\n"
    assert [name for name, _ in names(rank)] == ["/jobs"]
    done = command("rm", "--prefix", "/job/")
    assert (done.status, done.err) == (1, 'shmd: no name starts with "/job/"\n')


def test_rm_version_leaves_the_others(rank, command):
    def load(me):
        for name, version in (("/m/a", 1), ("/m/a", 2), ("/m/a", ""), ("/m/b", 2), ("/m/c", 3)):
            me.client.load(name, set, version=version, keep="forever")

    rank().run(load)
    assert command("rm", "/m/a", "--version", "1").out == "removed version '1' of /m/a\n"
    done = command("rm", "/m/a", "--version", "1")
    assert (done.status, done.err) == (1, "shmd: \"/m/a\" has no version '1'; it has '2'.\n")
    assert command("rm", "--prefix", "/m/", "--version", "2").out.count("removed") == 2
    assert command("rm", "--prefix", "/m/", "--version", "2").status == 1
    assert command("rm", "/m/c", "--version", "").status == 1  # as from an unset shell variable
    assert "printable" in command("rm", "/m/c", "--version", "\udcff").err
    left = rank().run(lambda me: [(i.name, i.version) for i in me.client.list() if not i.removed])
    assert left == [("/m/a", ""), ("/m/c", "3")]


def test_root_must_say_whose_name_it_means_and_a_user_may_not(rank, command):
    need_root()
    keep(rank, "x", uid=4001)
    keep(rank, "x", uid=4002)
    assert "(4001, 4002); choose one with --user" in command("rm", "x").err
    assert "only root" in command("rm", "--user", "4002", "x", uid=4001).err
    assert "no user 'no one'" in command("rm", "--user", "no one", "x").err
    assert command("rm", "--user", "4002", "x").status == 0
    assert names(rank) == [("/default/x", 4001)]
