package cgroup

import (
	"errors"
	"strings"
	"testing"

	"github.com/containerd/cgroups/v3"
	"github.com/moby/sys/mountinfo"
)

func TestOwnGroupIsFoundOnEveryKindOfHost(t *testing.T) {
	v2 := func(dir string) Group { return Group{dir, dir, dir, dir} }
	const (
		wholeV2 = "30 1 0:26 / /cg rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
		v1      = "31 1 0:27 / /v1/memory rw - cgroup cgroup rw,memory\n" +
			"32 1 0:28 / /v1/cpuset rw - cgroup cgroup rw,cpuset\n" +
			"33 1 0:29 / /v1/cpu,cpuacct rw - cgroup cgroup rw,cpu,cpuacct\n" +
			"34 1 0:30 / /v1/pids rw - cgroup cgroup rw,pids\n"
		inV1 = "4:memory:/m\n3:cpu,cpuacct:/c\n2:pids:/p\n"
	)
	tests := map[string]struct {
		cgroup, mountinfo string
		want              Group // the zero Group means ErrUnsupported
	}{
		"v2":                {"0::/a/b", wholeV2, v2("/cg/a/b")},
		"supervisor's leaf": {"0::/a/" + SupervisorGroup, wholeV2, v2("/cg/a")},
		"hybrid":            {inV1 + "0::/u", v1 + wholeV2, Group{"/cg/u", "/v1/memory/m", "/v1/pids/p", "/v1/cpu,cpuacct/c"}},
		"only pids on v1":   {"2:pids:/p\n0::/u", v1 + wholeV2, Group{"/cg/u", "/cg/u", "/v1/pids/p", "/cg/u"}},
		"subtree":           {"0::/pod/a", `30 1 0:26 /pod /my\040cg rw - cgroup2 none rw`, v2("/my cg/a")},
		"writable mount":    {"0::/a", "29 1 0:26 / /ro ro - cgroup2 none rw\n" + wholeV2, v2("/cg/a")},
		"leaf is the mount": {"0::/" + SupervisorGroup, "30 1 0:26 /" + SupervisorGroup + " /" + SupervisorGroup + " rw - cgroup2 none rw", v2("/" + SupervisorGroup)},

		"sibling subtree":         {"0::/pod2", "30 1 0:26 /pod /cg rw - cgroup2 none rw", Group{}},
		"mount outside namespace": {"0::/", "30 1 0:26 /../.. /cg rw - cgroup2 none rw", Group{}},
		"group outside namespace": {"0::/../a", wholeV2, Group{}},
		"v1 alone":                {inV1, v1, Group{}},
		"v1 not mounted":          {inV1 + "0::/", wholeV2, Group{}},
		"memory with pids":        {"1:memory,pids:/\n0::/", wholeV2 + "31 1 0:27 / /v1 rw - cgroup none rw,memory,pids", Group{}},
	}
	for name, test := range tests {
		t.Run(name, func(t *testing.T) {
			v1, v2, err := cgroups.ParseCgroupFromReaderUnified(strings.NewReader(test.cgroup))
			if err != nil {
				t.Fatal(err)
			}
			mounts, err := mountinfo.GetMountsFromReader(strings.NewReader(test.mountinfo), nil)
			if err != nil {
				t.Fatal(err)
			}
			got, _, err := locate(v1, v2, mounts)
			if got != test.want || errors.Is(err, ErrUnsupported) != (test.want == Group{}) {
				t.Errorf("got %+v, %v; want %+v", got, err, test.want)
			}
		})
	}
}

func TestUnaccountedSwapIsRefusedOnlyWhileItIsOn(t *testing.T) {
	const heading = "Filename\tType\tSize\tUsed\tPriority"
	if err := checkUnaccountedSwap(heading); err != nil {
		t.Errorf("with swap off: %v", err)
	}
	if err := checkUnaccountedSwap(heading + "\n/swap file 1024 0 -2"); !errors.Is(err, ErrUnsupported) {
		t.Errorf("with swap on: %v", err)
	}
}
