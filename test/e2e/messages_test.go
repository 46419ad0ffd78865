package e2e

import (
	"regexp"
	"runtime"
	"strings"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

func TestRootWithoutAnImageSaysJustThat(t *testing.T) {
	s := harness.Start(t)
	if got := s.Run("--root", "--", "true").WantCode(125).Stderr; got != "supctl: --root needs --image\n" {
		t.Errorf("supctl said %q", got)
	}
	s.Run("--root", "--image", imageDirectory(t, harness.Alice, imageBase(t)...), "--", "id", "-u").WantOut("0\n")
}

func TestTheExamplesOfSupctlsHelpWorkAsWritten(t *testing.T) {
	s := harness.Start(t)
	s.World.SetAddresses("example.org", world.ServerA)
	_, examples, _ := strings.Cut(s.Supctl("--help").OK(), "Examples:\n")
	examples, _, _ = strings.Cut(examples, "\n\n")
	testenv.RequireTool(t, "/usr/bin/make")
	s.In(s.TempDir(harness.File{Name: "Makefile", Content: "test:\n\t@echo tested\n"})).
		Script(examples).WantCode(0).WantOutHas("example.org / via", "tested")
}

func TestEmptySpecFileIsRefused(t *testing.T) {
	s := harness.Start(t)
	run := func(content string) harness.Result {
		return s.In(s.TempDir(harness.File{Name: "s.yaml", Content: content})).Run("-f", "s.yaml", "--", "true")
	}
	for _, empty := range []string{"", "\n  \r\n", "\ufeff", "# workspace: {source: .}\n", "---\n"} {
		run(empty).WantCode(125).WantErr("s.yaml: it is empty")
	}
	run("{}").OK()
}

func TestAdviceForAMissingProgramMakesItRun(t *testing.T) {
	s := harness.Start(t)
	home := s.TempDir(
		harness.File{Name: ".lang/v1/bin/lang", Content: "#!/bin/sh\ncat $(dirname $(readlink -f $0))/../lib/says\n"},
		harness.File{Name: ".lang/v1/lib/says", Content: "ran\n"},
		harness.File{Name: ".lang/v1/etc/token", Content: "secret\n"},
	)
	dir := s.TempDir(
		harness.File{Name: "by-name", Content: "#!/usr/bin/env lang\n"},
		harness.File{Name: "by-path", Content: "#!" + home + "/.lang/v1/bin/lang\n"},
		harness.File{Name: "dos", Content: "#!/bin/sh\r\n"},
	)
	harness.Symlink(t, harness.Alice, home+"/.lang/v1/bin/lang", dir+"/venv/lang")
	harness.Symlink(t, harness.Alice, home+"/.lang/v1/etc/token", dir+"/planted")
	alice := s.AtHome(home, ".lang/v1/bin").In(dir)
	advice := regexp.MustCompile(`launch it with: (.*)`)
	for program, why := range map[string]string{
		"lang": "not found in the sandbox's PATH", "./by-name": "lang", "./by-path": "its interpreter is not in the sandbox", "venv/lang": "it is a link to",
	} {
		got := alice.Run("--workspace", ".", "--", program).WantCode(127).WantErr(why, "launch it with:").WantNowhere("/etc")
		alice.Script("supctl run --workspace . " + advice.FindStringSubmatch(got.Stderr)[1] + " -- " + program).WantOut("ran\n")
	}
	alice.Run("--workspace", ".", "--", "./planted").WantCode(127).WantNowhere("launch it with")
	alice.Run("--workspace", ".", "--", "./dos").WantCode(127).WantErr(`"/bin/sh\r"`)
	alice.Launch().Sh("lang").WantCode(127).WantErr("was not found", "--mount PATH")
	alice.Run("--cwd", home, "--", "true").WantCode(125).WantErr(home, "mount it")
}

func TestAKillByTheFilterIsExplained(t *testing.T) {
	harness.NativeOnly(t, harness.OwnKernel)
	if runtime.GOARCH != "amd64" {
		testenv.Unavailable(t, "the program is for amd64")
	}
	s := harness.Start(t)
	alice := s.In(s.TempDir(harness.File{Name: "old.c", Content: `int main(int n) { if (n > 1) __asm__ volatile("int $0x80" :: "a"(20)); return 0; }`}))
	alice.Host(testenv.RequireTool(t, "gcc"), "-w", "-o", "old", "old.c").OK()
	if alice.Host("./old", "32").Code != 0 {
		testenv.Unavailable(t, "this kernel takes no 32-bit calls")
	}
	alice.Run("--workspace", ".", "--", "./old").WantCode(0).WantNowhere("filter")
	alice.Run("--workspace", ".", "--", "./old", "32").WantCode(159).WantErr("filter", "64-bit build")
	alice.Sh("./old 32; exit", "--workspace", ".").WantCode(159).WantErr("filter", "64-bit build")
}
