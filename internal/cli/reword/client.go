package reword

import (
	"strings"

	"google.golang.org/protobuf/proto"
	"google.golang.org/protobuf/reflect/protoreflect"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/model/advice"
)

// Option makes a client reword the advice in all its responses and errors.
func Option() client.Option {
	return client.Rewrite(
		func(response proto.Message) { walk(response.ProtoReflect()) },
		func(e *client.Error) { rewrite(e.Advice, nil, &e.Message) },
	)
}

// walk rewords a message and all those within it. No map of the API's holds messages.
func walk(m protoreflect.Message) {
	m.Range(func(field protoreflect.FieldDescriptor, value protoreflect.Value) bool {
		switch {
		case field.Message() == nil || field.IsMap():
		case field.IsList():
			for i := range value.List().Len() {
				walk(value.List().Get(i).Message())
			}
		default:
			walk(value.Message())
		}
		return true
	})
	switch m := m.Interface().(type) {
	case *cordonv1.Check:
		rewrite(m.GetAdvice(), nil, &m.Detail, &m.Remedy)
	case *cordonv1.Denial:
		rewrite(m.GetAdvice(), nil, &m.Message)
	case *cordonv1.Event:
		rewrite(m.GetAdvice(), nil, &m.Message)
	case *cordonv1.ExportGitResponse:
		rewrite(m.GetAdvice(), &m.Notices)
	case *cordonv1.Isolation:
		rewrite(m.GetAdvice(), nil, &m.Message)
	case *cordonv1.Result:
		rewrite(m.GetAdvice(), nil, &m.Message)
	case *cordonv1.Sandbox:
		rewrite(m.GetAdvice(), &m.Notices, &m.EndMessage)
	case *cordonv1.ScheduleRun:
		rewrite(m.GetAdvice(), nil, &m.Error)
	case *cordonv1.ScheduleRunReport:
		rewrite(m.GetAdvice(), &m.Notices)
		for i, notice := range m.GetNotices() {
			m.Notices[i] = checkStoredReset(notice)
		}
	}
}

// rewrite rewords notices, unless that is nil, and texts. It also updates the text of each
// piece of advice, so that this is still a part of them in supctl's JSON.
func rewrite(list []*cordonv1.Advice, notices *[]string, texts ...*string) {
	if len(list) == 0 {
		return
	}
	all := make([]advice.Advice, len(list))
	for i, a := range list {
		all[i] = advice.Advice{Kind: advice.Kind(strings.TrimPrefix(a.GetKind().String(), "ADVICE_KIND_")), Text: a.GetText(), Values: a.GetValues()}
		a.Text = phrase(all[i])
	}
	if notices != nil {
		*notices = Notices(*notices, all)
	}
	for _, text := range texts {
		*text = Text(*text, all)
	}
}
