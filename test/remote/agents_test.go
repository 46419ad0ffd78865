//go:build remote

package remote

import (
	"encoding/hex"
	"regexp"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/model"
	"github.com/cordon/cordon/test/remote/rig"
)

func TestTheOpenAIAgentsSDKRunsItsAgentsInSandboxes(t *testing.T) {
	server := model.New("the-key")
	server.Answer = func(body string) model.Reply {
		if result := model.ToolResult(body); result != "" {
			if printed := regexp.MustCompile(`<<(.*?)>>`).FindStringSubmatch(result); printed != nil {
				return model.Reply{Text: printed[1]}
			}
			return model.Reply{Text: result}
		}
		script, _ := hex.DecodeString(regexp.MustCompile(`run:(\w*)`).FindStringSubmatch(body)[1])
		return model.Reply{Shell: string(script)}
	}
	t.Cleanup(harness.World(t).Handle("model.wild.test", server))
	bob := rig.Start(t).SDK(rig.Newest).Env("OPENAI_BASE_URL=https://model.wild.test/v1", "OPENAI_API_KEY=the-key")
	rig.TestFile(t, bob, "agents.test.mjs")
}
