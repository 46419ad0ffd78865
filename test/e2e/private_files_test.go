package e2e

import (
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// manyFiles makes up to 200,000 empty files with the longest names in the directory $d.
const manyFiles = `long=$(printf %0245d 0); i=0; while [ $i -lt 200000 ]; do : >$d/$long$i; i=$((i+1)); done`

func TestEmptyFilesRunOutOfSpaceAndCanBeRemoved(t *testing.T) {
	s := harness.Start(t)
	for name, c := range map[string]struct {
		dirs  []string
		flags []string
	}{
		"the root": {[]string{"/tmp"}, nil},
		"a tmpfs":  {[]string{"/tmp", "/cache"}, []string{"--tmpfs", "/cache:1GiB"}},
		"an image": {[]string{"/tmp"}, []string{"--image", imageDirectory(t, harness.Alice, imageBase(t)...)}},
	} {
		t.Run(name, func(t *testing.T) {
			box := s.T(t).Launch(append(c.flags, "--memory", "64MiB")...)
			for _, dir := range c.dirs {
				box.Sh("mkdir " + dir + "/d; dd if=/dev/zero bs=64k count=2k of=" + dir + "/big").WantFailure().WantErr("No space left")
				box.Sh("d=" + dir + "/d; " + manyFiles).WantFailure().WantErr("No space left").WantNowhere("out of memory")
			}
			for _, dir := range c.dirs {
				box.Sh("cd " + dir + " && rm -r d big && touch again").WantCode(0).WantNowhere("out of memory")
			}
			box.Teardown()
		})
	}
}

func TestTmpfsThatCannotFitInMemoryIsSaidToBeSmaller(t *testing.T) {
	s := harness.Start(t)
	const size = "df -m --output=size /cache | tail -1 | tr -dc 0-9"
	s.Sh(size, "--memory", "64MiB", "--tmpfs", "/cache:1GiB").WantOut("42").WantErr("/cache holds 42 MiB", "--memory")
	s.Sh(size, "--memory", "64MiB", "--tmpfs", "/cache:32MiB").WantOut("32").WantNowhere("holds")
}

// defaultRatios are the default limits of a host with 1 GiB.
const defaultRatios = "{per_caller: {memory: 768MiB}, defaults: {memory: 512MiB}}"

const fillTmp = "dd if=/dev/zero of=/tmp/big bs=1M count=1024"

func TestFullTmpOfSeveralSandboxesHarmsNoNeighbour(t *testing.T) {
	s := harness.Start(t, harness.Config(defaultRatios))
	neighbour := s.Launch()
	waiting := neighbour.Background("exec", "--", "sh", "-c", "echo ready; until [ -e /tmp/go ]; do sleep 0.1; done; echo alive")
	waiting.AwaitOut("ready")
	image := imageDirectory(t, harness.Alice, imageBase(t)...)
	boxes := []harness.Sandbox{s.Launch(), s.Launch("--image", image), s.Launch()}

	boxes[0].Sh("head -c 370M /dev/zero >/tmp/big").OK()
	for _, box := range boxes {
		box.Sh(fillTmp).WantFailure().WantErr("No space left").WantNowhere("out of memory")
	}
	s.Sh(fillTmp).WantFailure().WantErr("No space left").WantNowhere("out of memory")
	neighbour.Sh("head -c 4M /dev/zero >/tmp/go && dd if=/dev/zero of=/dev/null bs=64M count=1").OK()
	waiting.Wait().WantOut("ready\nalive\n")
	s.As(harness.Bob).Sh("head -c 128M /dev/zero >/tmp/big").OK()

	// The room comes back, also under the next supervisor.
	s.Kill()
	s.Restart()
	for _, box := range boxes {
		box.Sh("rm /tmp/big").OK()
	}
	testenv.Eventually(t, "the neighbour to get its full size", func() bool {
		return neighbour.Sh("df -m --output=size /tmp | tail -1 | tr -dc 0-9").OK() == "384"
	})
}

func TestSandboxesThatFillTheirTmpAtOnceAllGetNoSpace(t *testing.T) {
	s := harness.Start(t, harness.Config(defaultRatios))
	var writers []*harness.Process
	for _, box := range []harness.Sandbox{s.Launch(), s.Launch(), s.Launch()} {
		writers = append(writers, box.Background("exec", "--", "sh", "-c", fillTmp))
	}
	for _, writer := range writers {
		writer.Wait().WantFailure().WantErr("No space left").WantNowhere("out of memory")
	}
}
