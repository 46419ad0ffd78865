//go:build agents

package agents

import (
	"strings"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/model"
	"github.com/cordon/cordon/test/testenv"
)

func TestAnAgentWorksInAnImageThatHasNeitherItNorNode(t *testing.T) {
	t.Parallel()
	for agent, args := range map[string][]string{"claude": {"-p", "look"}, "codex": {"exec", "look"}} {
		t.Run(agent, func(t *testing.T) {
			t.Parallel()
			d := newDesk(t)
			// The image has what every Debian has: a shell, and the C and C++ libraries.
			image := d.TempDir()
			d.In(image).Host("sh", "-ec", `mkdir bin; cp "$0" /bin/bash bin; for name in $("$0" --list); do [ -e bin/$name ] || ln -s busybox bin/$name; done
				libc=$(ldd /bin/bash | grep -o '/.*/libc\.so' | xargs dirname)
				cp --parents -L $(ldd /bin/bash | grep -o '/[^ ]*') $libc/libm.so.6 $libc/libdl.so.2 $libc/librt.so.1 $libc/libpthread.so.0 $libc/libstdc++.so.6 $libc/libgcc_s.so.1 .
				echo from-the-image >says`, testenv.RequireTool(t, "busybox")).OK()
			d.model.Answer = func(body string) model.Reply {
				if strings.Contains(body, "cp /says") {
					return model.Reply{Text: "I have looked."}
				}
				return model.Reply{Shell: "cp /says result"}
			}
			dir := d.repository()
			d.In(dir).Supctl(append([]string{agent, "--image", image, "--"}, args...)...).WantCode(0).WantOutHas("I have looked.").WantNowhere(key)
			if got := harness.ReadFile(t, dir+"/result"); got != "from-the-image\n" {
				t.Errorf("the workspace has %q", got)
			}
		})
	}
}
